"""RobotPush: a robot hand pushes a disc; the objective is the disc's distance to a goal.

The task is Wang and Jegelka's (2017). This is an independent implementation, so its values are
not comparable with theirs.
"""

from __future__ import annotations

import math

import Box2D

GOAL = (3.0, 2.0)
_SPEED = 10.0
_TIME_STEP_S = 0.01


def simulate_push(x: float, y: float, duration: float) -> float:
    """Push from (x, y) towards the origin for `duration` / 10 s; return the distance to GOAL."""
    world = Box2D.b2World(gravity=(0, 0))
    table = world.CreateStaticBody()
    disc = world.CreateDynamicBody(position=(0, 0))
    disc.CreateCircleFixture(radius=1, density=0.05, friction=0.01)
    heading = math.atan2(-y, -x)
    hand = world.CreateDynamicBody(position=(x, y), angle=heading)
    hand.CreatePolygonFixture(box=(0.3, 1), density=0.1, friction=0.1)
    for body in (disc, hand):
        world.CreateFrictionJoint(bodyA=table, bodyB=body, maxForce=5, maxTorque=2)
    target_velocity = Box2D.b2Vec2(math.cos(heading), math.sin(heading)) * _SPEED
    for _ in range(int(10 * duration)):
        hand.ApplyForceToCenter((target_velocity - hand.linearVelocity) * (30 * hand.mass), True)
        world.Step(_TIME_STEP_S, 10, 10)
    return math.dist(disc.position, GOAL)
