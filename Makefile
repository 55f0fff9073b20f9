# Every target installs the system packages that it lacks, and says so. docs/testing.md describes the tests.

CARGO ?= cargo
TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))

# $(NEED_DEBIAN) PACKAGE...         installs Debian packages
# $$($(NEED_CONDA) NAME SPEC...)    installs conda-forge packages under target/, and gives their prefix
# $$($(NEED_PYTHON) NAME SPEC...)   the same for PyPI's
NEED_DEBIAN := scripts/need-debian
NEED_CONDA := scripts/need-conda
NEED_PYTHON := scripts/need-python

API_FEATURES := --features rsrdma/complex,rsrdma/cuda,rsrdma/ndarray

# Tests that wait have limits of their own. This ends any other test program that hangs.
TIME_LIMIT := --config "target.'cfg(all())'.runner = 'timeout --verbose --foreground $$((15 * $${RSRDMA_TEST_PATIENCE:-1}))m'"

.PHONY: build
build: build-packages
	$(CARGO) build --release

.PHONY: build-packages
build-packages:
	@$(NEED_DEBIAN) build-essential pkg-config libclang-dev libopenmpi-dev openmpi-bin libfabric-dev

.PHONY: test-packages
test-packages: build-packages
	@$(NEED_DEBIAN) gfortran mpich libmpich-dev iproute2 util-linux mount hostname environment-modules valgrind python3-dev

.PHONY: test
test: test-packages
	$(CARGO) build --workspace --all-targets $(API_FEATURES)
	$(CARGO) test --workspace --no-fail-fast $(API_FEATURES) $(TIME_LIMIT)
	[ "$$(id -u)" != 0 ] || $(CARGO) test --workspace $(API_FEATURES) --lib --test faults -- --ignored another_user
	$(MAKE) --no-print-directory test-engine-loom test-cuda-compilers

# The models of the rings are ordinary tests. Those of the engine's locks need a build of their own.
.PHONY: test-loom test-engine-loom
test-loom: test-engine-loom
	$(CARGO) test -p btl-sm -p gpu-cuda --test loom

test-engine-loom:
	RUSTFLAGS='--cfg loom' $(CARGO) test --target-dir $(TARGET)/loom -p osc-rdma --lib $(TIME_LIMIT) loom

# The Rust API on MPICH's own windows, without libfabric, and then on the engine. MPICH=prefix names one that is installed already.
TEST_API := $(CARGO) test --target-dir $(TARGET)/mpich --package rsrdma --no-default-features $(API_FEATURES)

.PHONY: test-mpich
test-mpich: test-packages
	mpich=$(or $(MPICH),$$($(NEED_CONDA) mpich 'mpich=5.0')) && \
	export MPICC=$$mpich/bin/mpicc MPICH_CC=gcc RSRDMA_TEST_MPI=$$mpich RUSTFLAGS="-Clink-arg=-Wl,-rpath,$$mpich/lib" && \
	$(TEST_API) && $(TEST_API) --features engine

# The folder can be copied to a machine with a GPU. Without one, each test is a skip.
.PHONY: test-gpu
test-gpu: test-packages
	CARGO=$(CARGO) tests/gpu/pack $(TARGET)/gpu
	$(TARGET)/gpu/run $(ONLY)

# What NVIDIA's compilers can check without a GPU.
.PHONY: test-cuda-compilers
test-cuda-compilers: build-packages
	tests/gpu/compile $(TARGET)/cuda

.PHONY: ptx
ptx:
	@$(NEED_DEBIAN) clang-19
	clang-19 -x cuda --cuda-device-only -nocudainc -nocudalib --cuda-gpu-arch=sm_70 --cuda-feature=+ptx63 -O2 -Wall -Wextra -Werror \
		-fno-strict-aliasing -fno-unroll-loops -I include -include gpu-cuda/kernel/builtins.h \
		-S gpu-cuda/kernel/kernels.cu -o gpu-cuda/kernel/kernels.ptx

.PHONY: test-vendor
test-vendor: build-packages
	CARGO=$(CARGO) tests/vendor $(TARGET)/vendor

# ONLY=text runs the tests whose names contain it.
.PHONY: test-arm
test-arm: build-packages
	tests/arm $(TARGET)/arm $(ONLY)

.PHONY: test-programs
test-programs:
	RSRDMA_TEST_PROGRAMS=$(or $(PROGRAMS),20000) $(CARGO) test --release -p osc-testkit -- random_hosts packets::

# Where it may handle faults, Rust gives each thread a signal stack, and so many would pass vm.max_map_count.
.PHONY: test-scale
test-scale:
	RSRDMA_TEST_PATIENCE=20 $(CARGO) test --release -p osc-testkit --test scale \
		--config "target.'cfg(all())'.runner = 'env --ignore-signal=SEGV,BUS'" -- --ignored --nocapture

# Valgrind runs one thread at a time, and without its fair scheduler a spinning rank keeps its turn.
# It also computes x87 numbers in only 64 bits.
VALGRIND := valgrind -q --error-exitcode=1 --fair-sched=yes --leak-check=full --show-leak-kinds=definite \
	--errors-for-leak-kinds=definite

.PHONY: test-valgrind
test-valgrind:
	@$(NEED_DEBIAN) valgrind
	RSRDMA_TEST_PATIENCE=10 $(CARGO) test --release -p osc-rdma -p osc-testkit --tests \
		--config "target.'cfg(all())'.runner = '$(VALGRIND)'" -- --skip long_double_keeps_all_its_precision

.PHONY: fuzz
fuzz:
	@command -v cargo-fuzz >/dev/null || $(CARGO) install --locked cargo-fuzz
	for decoder in layout wire; do \
		cargo +nightly fuzz run --fuzz-dir osc-rdma/.fuzz $$decoder -- \
			-max_len=1024 -len_control=0 -timeout=10 -max_total_time=$(or $(FUZZ_SECONDS),300) || exit; \
	done

.PHONY: test-long
test-long: build-tests
	$(CARGO) test --workspace $(API_FEATURES) --test mpi --test api -- --ignored
	$(CARGO) test --workspace $(API_FEATURES) --test faults -- --ignored --test-threads 1 --nocapture scale::
	$(CARGO) test --workspace $(API_FEATURES) --test transport -- --ignored 4_gib
	$(CARGO) test --workspace $(API_FEATURES) --test heap -- --ignored huge_pages

# ONLY=text runs the cases whose names contain it.
.PHONY: test-outside test-outside-openmpi test-outside-mpich
test-outside: test-outside-openmpi test-outside-mpich

test-outside-openmpi test-outside-mpich: test-outside-%: build-tests
	@$(NEED_DEBIAN) autoconf automake libtool debian-archive-keyring python3-venv nwchem-$* nwchem-data libcoarrays-$*-dev
	MPI=$* tests/outside/prepare $(TARGET)/outside-$*
	MPI=$* $(CARGO) test --workspace $(API_FEATURES) --test outside -- $(ONLY)

.PHONY: test-slurm
test-slurm: build-tests
	@$(NEED_DEBIAN) slurmctld slurmd slurm-client munge
	$(CARGO) run -p rsrdma-harness --example test-hosts -- 2 tests/slurm $(TARGET)/debug/rsrdma

.PHONY: lint
lint: build-packages
	@$(NEED_DEBIAN) shellcheck python3-venv
	$(CARGO) fmt --all --check
	$(CARGO) check --workspace
	$(CARGO) clippy --workspace --all-targets $(API_FEATURES) -- -D warnings
	git grep -lE '^#!/(usr/)?bin/(env )?(ba)?sh' -- ':!*.rs' ':!*.md' | xargs shellcheck
	[ -x $(TARGET)/python/bin/numpy-config ] || { /usr/bin/python3 -m venv $(TARGET)/python && $(TARGET)/python/bin/pip install --quiet ruff mypy mpi4py numpy; }
	git ls-files '*.py' | xargs $(TARGET)/python/bin/ruff check --no-cache
	$(TARGET)/python/bin/mypy --cache-dir $(TARGET)/python/cache --strict --ignore-missing-imports benches examples imb-runs/programs packaging python

# Two ranks on this host: as root too, and on one core if there is no second.
RUN_PAIR := mpirun -n 2 --allow-run-as-root --oversubscribe
RSRDMA := $(TARGET)/release/rsrdma
BENCH_ACCUMULATE := $(RSRDMA) bench --cases accumulate,burst,accumulate-strided --memory alloc-mem

.PHONY: run
run: build
	$(RUN_PAIR) $(BENCH_ACCUMULATE) --json >$(TARGET)/stock.json
	$(RUN_PAIR) $(RSRDMA) exec $(BENCH_ACCUMULATE) --baseline $(TARGET)/stock.json

.PHONY: package
package: build
	@$(NEED_DEBIAN) dpkg-dev
	scripts/package $(RSRDMA) $(TARGET)

.PHONY: wheel test-wheel
wheel:
	@$(NEED_DEBIAN) build-essential pkg-config libclang-dev libfabric-dev
	CARGO=$(CARGO) scripts/wheel $(TARGET)/wheel

test-wheel: wheel
	tests/wheel $(TARGET)/wheel/dist/*.whl

.PHONY: conda
conda:
	$$($(NEED_CONDA) rattler-build rattler-build)/bin/rattler-build build --experimental --channel conda-forge \
		--recipe packaging/conda --output-dir $(TARGET)/conda-package

# One build of the component on each series of Open MPI. ONLY=text runs the tests whose names contain it.
unexport ONLY # The test programs would take it for the name of a case.
TEST_SERIES := $(CARGO) test --workspace $(API_FEATURES) --no-fail-fast --test mpi --test component --test command --test faults --test memory --test stock
TEST_NEWER := $(CARGO) test --workspace $(API_FEATURES) --test component --test stock
IN_DEBIAN_SID := --config 'target."cfg(all())".runner = "$(CURDIR)/scripts/in-debian-sid"'

.PHONY: test-versions test-4.1 test-5.0 test-6.0 build-tests
test-versions: test-4.1 test-5.0 test-6.0 test-preloaded

build-tests: test-packages
	$(CARGO) build --workspace --all-targets $(API_FEATURES)

test-4.1: build-tests
	ompi_info --version | grep 'Open MPI v4\.1\.'
	$(TEST_SERIES) -- $(ONLY)

test-5.0: build-tests
	RSRDMA_TEST_MPI=$$($(NEED_CONDA) openmpi5 'openmpi=5.0') && export RSRDMA_TEST_MPI && \
		$(TEST_SERIES) -- $(ONLY) && $(TEST_NEWER) -- --ignored since_5_0

# Sid's MPICH has no static library.
test-6.0: build-tests
	scripts/in-debian-sid ompi_info --version | grep 'Open MPI v6\.0\.'
	$(TEST_SERIES) $(IN_DEBIAN_SID) -- $(ONLY) --skip a_static_mpi
	$(TEST_NEWER) $(IN_DEBIAN_SID) -- --ignored since_
	$(CARGO) test -p rsrdma-shim --lib $(IN_DEBIAN_SID) -- --include-ignored datatype::

# The preloaded library on the MPIs that `make test` lacks. Intel MPI has no mpi_f08 for gfortran. The standard ABI
# and PyPI's Open MPI have no Fortran at all, and the latter no large counts.
TEST_PRELOADED := $(CARGO) test --workspace $(API_FEATURES) --no-fail-fast --test preloaded --test headers -- $(ONLY)

.PHONY: test-preloaded
test-preloaded: build-tests
	mpi=$$($(NEED_CONDA) mpich-fortran 'mpich=5.0' 'gfortran=15') && export RSRDMA_TEST_OTHER_MPI=$$mpi && \
		$(TEST_PRELOADED) && RSRDMA_TEST_STANDARD_ABI=1 $(TEST_PRELOADED) --skip fortran
	mpi=$$($(NEED_CONDA) mvapich 'mvapich=4.1') && RSRDMA_TEST_OTHER_MPI=$$mpi $(TEST_PRELOADED)
	mpi=$$($(NEED_PYTHON) intel-mpi impi-rt impi-devel mpi4py) && export RSRDMA_TEST_OTHER_MPI=$$mpi && \
		$(TEST_PRELOADED) --skip fortran:: --skip fortran_module && RSRDMA_TEST_STANDARD_ABI=1 $(TEST_PRELOADED) --skip fortran
	mpi=$$($(NEED_PYTHON) openmpi openmpi mpi4py) && RSRDMA_TEST_OTHER_MPI=$$mpi $(TEST_PRELOADED) --skip fortran --skip counts_are_large

# Every provider that needs no hardware, in both registration modes, on Debian's libfabric and on conda-forge's.
# psm3 comes with Intel MPI's.
TEST_FABRICS := $(CARGO) test -p libfabric-sys -p btl-ofi -- --include-ignored --skip verbs && \
	$(CARGO) test -p rsrdma-harness --test fabrics --test strict -- --include-ignored --skip psm3

.PHONY: test-fabrics
test-fabrics: test-packages
	$(CARGO) build
	$(TEST_FABRICS)
	prefix=$$($(NEED_CONDA) openmpi5 'openmpi=5.0') && export RSRDMA_TEST_MPI=$$prefix && $(TEST_FABRICS)
	prefix=$$($(NEED_CONDA) intel-mpi 'impi_rt=2021') && \
		RSRDMA_TEST_PSM3=$$prefix $(CARGO) test -p rsrdma-harness --test fabrics -- --ignored psm3

# ONLY=text runs the jobs whose lines in tests/verbs/jobs contain it.
.PHONY: test-verbs
test-verbs: build
	@$(NEED_DEBIAN) qemu-system-x86 debootstrap cpio xz-utils
	CARGO=$(CARGO) ONLY='$(subst ','\'',$(ONLY))' tests/verbs/run
