# `bentoml serve` and `bentoml build` read this. LVQSERVE_MODEL chooses the model for both.
service: "lvqserve.service.bento:service"
description: "An image classifier that knows when it doesn't know."
include:
  - "/lvqserve/"
envs:
  - name: BENTOML_DO_NOT_TRACK
    value: "true"
  - name: ORT_DISABLE_TELEMETRY
    value: "1"
  # With these, the NVIDIA container toolkit brings in the host's driver.
  - name: NVIDIA_VISIBLE_DEVICES
    value: all
  - name: NVIDIA_DRIVER_CAPABILITIES
    value: compute,utility
python:
  # Pinned here rather than locked, since BentoML's locking ignores pip's configuration.
  lock_packages: false
  packages:
    # The extras are CUDA 13 and cuDNN 9, so the image needs no CUDA base. It runs on a CPU too.
    - onnxruntime-gpu[cuda,cudnn]==1.32.0
    - httptools==0.9.0
    - numpy==2.4.6
    - onnx==1.24.0
    - pi-heif==1.4.0
    - pillow==13.0.0
    - pydantic==2.14.4
    - uvloop==0.24.0
