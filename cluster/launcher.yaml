# GPU nodes on AWS, with no public address. Fill in the values in angle brackets, then, in the
# repository's root, on a machine that can reach the subnet:
#     ray get-auth-token --generate > /dev/null
#     ray up cluster/launcher.yaml
#     ray exec cluster/launcher.yaml \
#         'python /app/examples/accuracy_vs_latency.py --gpus 1 --storage s3://<bucket>/runs'
#     ray down cluster/launcher.yaml
cluster_name: kendo-tune
max_workers: 8
idle_timeout_minutes: 10

provider:
  type: aws
  region: <region>
  use_internal_ips: true
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: <the image of cluster/Dockerfile>
  container_name: kendo-tune
  run_options:
    - --env=RAY_AUTH_MODE=token
    - --env=RAY_USAGE_STATS_ENABLED=0
    # NVIDIA's runtime exposes no GPU without these. They are not set in the image, where they
    # would expose every GPU to Kubernetes pods that request none.
    - --env=NVIDIA_VISIBLE_DEVICES=all
    - --env=NVIDIA_DRIVER_CAPABILITIES=compute,utility

file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token

available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      <<: &private
        ImageId: <an Ubuntu image with Docker and NVIDIA's container toolkit>
        # Set explicitly, so that the launcher does not create a publicly open security group.
        NetworkInterfaces:
          - DeviceIndex: 0
            AssociatePublicIpAddress: false
            SubnetId: <a private subnet>
            Groups: [<a security group that admits only its members and your SSH>]
        IamInstanceProfile:
          Name: <a profile that may write to the bucket and start workers>
        BlockDeviceMappings:
          - DeviceName: /dev/sda1
            Ebs: {VolumeSize: 200}
      InstanceType: m6i.xlarge
  gpu:
    min_workers: 1
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      <<: *private
      InstanceType: g5.2xlarge
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile:
        Name: <a profile that may write to the bucket>
head_node_type: head

setup_commands: []
head_setup_commands:
  - pip install --user boto3
worker_setup_commands:
  # Ray advertises the declared GPU without detecting it, so fail here if CUDA is unavailable.
  - python -c "import torch; torch.cuda.init()"
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --include-dashboard=false --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address="$RAY_HEAD_IP:6379"
