# The toolchain and libraries that ./dev installs into .conda/.
name: pipeloom
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Compiler and build tools. libtorch needs the GCC that it was built with.
  - cxx-compiler=2.0
  - gxx_linux-64=15.3
  - cmake=4.4
  - ninja=1.13
  - ccache=4.14
  - mold=2.40
  # Libraries.
  - libtorch=2.14.1=cpu*
  - libabseil=20260526
  - libprotobuf=7.35
  - nlohmann_json=3.12
  - rapidjson=1.1
  - cli11=2.7
  - nccl=2.29
  - cuda-cudart-dev=13.2
  # Tests and benchmarks.
  - gtest=1.17
  - gmock=1.17
  - graphviz=14.1
  - markdown-it-py=4
  - peft=0.18
  - pytest=9.1
  - transformers=5.9
  # The Python package.
  - python=3.13
  - pytorch=2.14.1=cpu*
  - numpy=2.5
  - pybind11=3.0
  - scikit-build-core=1.1
  - pip
  # Linters.
  - clang-tools=22.1.0
  - clang=22.1.0
  - clangxx=22.1.0
  - ruff=0.16
  - mypy=1.20
