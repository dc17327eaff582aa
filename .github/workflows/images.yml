name: Images

on:
  push:
    branches: [main]
  pull_request:
    paths:
      - .dockerignore
      - .github/workflows/images.yml
      - Dockerfile.*
      - constraints.txt
      - deploy/images/**
      - pyproject.toml
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: images-${{ github.ref }}
  cancel-in-progress: true

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        image: [cuda, musa, rocm, vulkan, xpu]
    env:
      IMAGE: ${{ matrix.image }}
      # Runners have no GPU, but Mesa has a software Vulkan driver.
      DEVICE: ${{ matrix.image == 'vulkan' && 'vulkan:0' || 'cpu' }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - name: Make room for a vendor's torch
        if: matrix.image != 'vulkan'
        run: sudo rm -rf /opt/hostedtoolcache /usr/local/.ghcup /usr/local/lib/android /usr/share/dotnet
      - name: Build
        run: docker build --file "Dockerfile.$IMAGE" --tag "latentd:$IMAGE" .
      - name: Draw a picture
        run: deploy/images/smoke.sh "latentd:$IMAGE" picture.png --device "$DEVICE"
