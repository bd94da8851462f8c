# What gpu.yaml needs in an AWS account: a bucket, two roles, a security group and two launch
# templates. None of them costs anything, apart from what the bucket holds. docs/clusters.md gives
# the command. It has never been deployed on AWS.
AWSTemplateFormatVersion: "2010-09-09"
Description: The bucket and the permissions of a ray-ood cluster.

Parameters:
  YourAddress:
    Type: String
    Description: The public IPv4 address of the machine on which you run `ray up`.
    AllowedPattern: '(\d{1,3}\.){3}\d{1,3}'
  Image:
    Type: AWS::SSM::Parameter::Value<AWS::EC2::Image::Id>
    Description: Ray's default image is too old for this torch, which needs driver 580 or later.
    Default: /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id

Resources:
  # AWS gives it a name that nobody can guess. It outlives this stack.
  Bucket:
    Type: AWS::S3::Bucket
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain
    Properties:
      PublicAccessBlockConfiguration:
        BlockPublicAcls: true
        BlockPublicPolicy: true
        IgnorePublicAcls: true
        RestrictPublicBuckets: true
      LifecycleConfiguration:
        Rules:
          # A node that is taken away during an upload leaves parts, which are billed.
          - Status: Enabled
            AbortIncompleteMultipartUpload: {DaysAfterInitiation: 1}

  BucketName:
    Type: AWS::SSM::Parameter
    Properties: {Name: /ray-ood/bucket, Type: String, Value: {Ref: Bucket}}

  UseBucket:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [s3:ListBucket, s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
            Resource:
              - Fn::Sub: ${Bucket.Arn}
              - Fn::Sub: ${Bucket.Arn}/*
            # If the bucket is deleted, a stranger may create one of the same name.
            Condition:
              StringEquals: {aws:ResourceAccount: {Ref: AWS::AccountId}}
          - Effect: Allow
            Action: [ssm:GetParameter]
            Resource:
              - Fn::Sub: arn:${AWS::Partition}:ssm:${AWS::Region}:${AWS::AccountId}:parameter/ray-ood/bucket

  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Action: sts:AssumeRole, Principal: {Service: ec2.amazonaws.com}}
      ManagedPolicyArns: [{Ref: UseBucket}]

  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Action: sts:AssumeRole, Principal: {Service: ec2.amazonaws.com}}
      ManagedPolicyArns: [{Ref: UseBucket}]
      Policies:
        - PolicyName: autoscale
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              # AWS cannot limit these to some resources.
              - Effect: Allow
                Action:
                  - ec2:DescribeInstances
                  - ec2:DescribeInstanceTypes
                  - ec2:DescribeLaunchTemplateVersions
                  - ec2:DescribeSecurityGroups
                  - ec2:DescribeSubnets
                Resource: ["*"]
              # It starts only instances of this cluster, with Amazon's images and this security group.
              - Effect: Allow
                Action: [ec2:RunInstances]
                Resource:
                  - Fn::Sub: arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*
                Condition:
                  StringEquals: {aws:RequestTag/ray-cluster-name: ray-ood}
              - Effect: Allow
                Action: [ec2:RunInstances]
                Resource:
                  - Fn::Sub: arn:${AWS::Partition}:ec2:${AWS::Region}::image/*
                # Deploying again takes a newer image, while a running head keeps to its own.
                Condition:
                  StringEquals: {ec2:Owner: amazon}
              - Effect: Allow
                Action: [ec2:RunInstances]
                Resource:
                  - Fn::Sub: arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:launch-template/${WorkerTemplate}
                  - Fn::Sub: arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:security-group/${Nodes.GroupId}
                  - Fn::Sub: arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:key-pair/ray-autoscaler*
                  - Fn::Sub: arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:network-interface/*
                  - Fn::Sub: arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:spot-instances-request/*
                  - Fn::Sub: arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:subnet/*
                  - Fn::Sub: arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:volume/*
              - Effect: Allow
                Action: [ec2:CreateTags]
                Resource:
                  - Fn::Sub: arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*
                Condition:
                  StringEquals: {ec2:CreateAction: RunInstances}
              - Effect: Allow
                Action: [ec2:CreateTags, ec2:TerminateInstances]
                Resource:
                  - Fn::Sub: arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*
                Condition:
                  StringEquals: {aws:ResourceTag/ray-cluster-name: ray-ood}
              - Effect: Allow
                Action: [iam:PassRole]
                Resource:
                  - Fn::GetAtt: [WorkerRole, Arn]
              # An account's first spot instance creates this role of AWS's own.
              - Effect: Allow
                Action: [iam:CreateServiceLinkedRole]
                Resource:
                  - Fn::Sub: arn:${AWS::Partition}:iam::${AWS::AccountId}:role/aws-service-role/spot.amazonaws.com/*
                Condition:
                  StringEquals: {iam:AWSServiceName: spot.amazonaws.com}

  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {Roles: [{Ref: WorkerRole}]}

  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {Roles: [{Ref: HeadRole}]}

  # In the default VPC. Ray's own group would admit SSH from every address.
  Nodes:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: SSH from one address, and anything between the nodes of ray-ood
      SecurityGroupIngress:
        - {IpProtocol: tcp, FromPort: 22, ToPort: 22, CidrIp: {Fn::Sub: "${YourAddress}/32"}}

  BetweenNodes:
    Type: AWS::EC2::SecurityGroupIngress
    Properties:
      GroupId: {Fn::GetAtt: [Nodes, GroupId]}
      SourceSecurityGroupId: {Fn::GetAtt: [Nodes, GroupId]}
      IpProtocol: "-1"

  HeadTemplate:
    Type: AWS::EC2::LaunchTemplate
    Properties:
      LaunchTemplateName: ray-ood-head
      LaunchTemplateData:
        IamInstanceProfile: {Arn: {Fn::GetAtt: [HeadProfile, Arn]}}
        ImageId: {Ref: Image}
        SecurityGroupIds: [{Fn::GetAtt: [Nodes, GroupId]}]

  WorkerTemplate:
    Type: AWS::EC2::LaunchTemplate
    Properties:
      LaunchTemplateName: ray-ood-worker
      LaunchTemplateData:
        IamInstanceProfile: {Arn: {Fn::GetAtt: [WorkerProfile, Arn]}}
        ImageId: {Ref: Image}
        SecurityGroupIds: [{Fn::GetAtt: [Nodes, GroupId]}]

Outputs:
  Bucket:
    Value: {Ref: Bucket}
