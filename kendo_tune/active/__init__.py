"""Active learning on arrays. Shapes: `d` input columns, encoded as `D` model features."""
