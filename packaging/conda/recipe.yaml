# `make conda` builds and tests this. The package has what the wheel has, and works beside any of conda-forge's MPIs.
context:
  version: ${{ load_from_file("../../Cargo.toml").workspace.package.version }}

package:
  name: rsrdma
  version: ${{ version }}

source:
  path: ../..

build:
  script:
    # bindgen does not look in the prefix by itself.
    - export CPATH=$PREFIX/include LIBCLANG_PATH=$BUILD_PREFIX/lib
    - export BINDGEN_EXTRA_CLANG_ARGS=--sysroot=$CONDA_BUILD_SYSROOT
    - python -m pip install --no-deps --no-build-isolation .
  python:
    version_independent: true

requirements:
  build:
    - ${{ compiler("c") }}
    - sysroot_${{ target_platform }} 2.17.*
    - rust >=1.89
    - clang
    - libclang
  host:
    - python
    - pip
    - hatchling >=1.27
    # Later packages have no headers. The engine loads whichever library is installed.
    - libfabric 1.22.*
  run:
    - python >=3.9
    - mpi4py >=4
    - numpy
    - libfabric >=1.17
  ignore_run_exports:
    from_package: [libfabric, python]

tests:
  - requirements:
      run: [mpich]
    files:
      source: [tests/programs/served.py, examples/samples.py]
    script:
      - timeout 120 mpiexec -n 2 rsrdma exec python tests/programs/served.py | grep 'rsrdma served'
      - timeout 120 mpiexec -n 2 python examples/samples.py | grep 'via mapped'

about:
  summary: Fast MPI one-sided communication for programs that are already built
  license: MIT OR Apache-2.0
  license_file: [LICENSE-APACHE, LICENSE-MIT]
