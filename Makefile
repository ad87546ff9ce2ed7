# Every target sets up what it needs: `make demo` and `make test` in $(VENV), the others in $(ENVS).
# TORCH picks the torch requirement, as in `make test TORCH=torch==2.13.0`.

PYTHON ?= python3
TORCH ?= torch
VENV ?= .venv
ENVS ?= .venvs
JOBS ?= $(shell n=$$(nproc); echo $$((n < 8 ? n : 8)))
# What `make test-versions` runs, as PYTHON-TORCH. Each comes from conda-forge, for the CPU.
VERSIONS ?= 3.11-2.13 3.12-2.9 3.13-2.14 3.14-2.10
# The CUDA build that `make test-cuda-build` runs on a fake driver. It is several GB.
CUDA_TORCH ?= torch==2.14.1
# The aarch64 build that `make test-aarch64` runs under emulation. Later ones bring CUDA's libraries.
ARM_TORCH ?= torch==2.10.0
WHEEL_PYTHONS ?= 3.11 3.12 3.13 3.14
CONDA ?= $(firstword $(foreach name,micromamba mamba conda,$(shell command -v $(name))))

# Builds made here check their assertions. Measure speed on a plain `pip install .` instead.
export TORCHMEM_ASSERTIONS ?= 1
# Hundreds of tests start a Python, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE
MAKEFLAGS += --silent --no-print-directory

BIN := $(VENV)/bin
ARM := $(ENVS)/aarch64
EMULATE := tests/emulation/aarch64.sh $(ARM)
C_FILES := $(shell find csrc tests benchmarks -name '*.[ch]')
EXTENSION_FILES := $(filter csrc/%,$(C_FILES))
PYTHON_INCLUDE = $(shell $(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')
CUDA_INCLUDE = $(dir $(firstword $(shell echo $(VENV)/lib/*/site-packages/nvidia/*/include/cuda.h)))
ARM_PACKAGES := pip setuptools nvidia-cuda-runtime-cu12 jinja2 matplotlib rich greenlet gevent pandas \
	pytest pytest-timeout pytest-xdist
PRINT_EXTRA := import sys, tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
	print(*project["optional-dependencies"][sys.argv[1]], sep="\n")
MACHINE := $(shell uname -m)
CONDA_CREATE = $(or $(CONDA),$(error This needs micromamba, mamba or conda)) create --quiet --yes \
	--prefix $(abspath $(@D)/..) --override-channels --channel conda-forge
python_of = $(word 1,$(subst -, ,$(1)))
torch_of = $(word 2,$(subst -, ,$(1)))

.PHONY: demo test pytest test-versions test-cuda-build test-aarch64 test-installs cross-compile wheels \
	fuzz lint tidy format clean FORCE
.PRECIOUS: $(ENVS)/%/conda-meta/history $(ENVS)/wheel-%/conda-meta/history

demo: $(VENV)/.built
	$(BIN)/torchmem run examples/train_transformer.py

test: lint pytest

pytest: $(VENV)/.extra-test
	$(BIN)/python -m pytest -q -n $(JOBS) --dist worksteal $(PYTEST_ARGS)

test-cuda-build: $(VENV)/.extra-test $(ENVS)/cuda/.torch
	$(ENVS)/cuda/bin/python -m pytest -q -n $(JOBS) $(PYTEST_ARGS) tests/cuda_allocator \
		tests/recording/test_layouts.py tests/recording/test_counters.py tests/tensors/test_value_seam.py

test-aarch64: $(ARM)/.built
	$(EMULATE) $(ARM)/venv/bin/python -m pytest -q -n $(JOBS) --dist worksteal $(PYTEST_ARGS) \
		$(or $(ARM_TESTS),$(shell sed /^\#/d tests/emulation/chosen_tests.txt))

# This machine's Python headers serve, since both processors give C's types the same sizes.
cross-compile: $(VENV)/.extra-lint
	mkdir -p build
	aarch64-linux-gnu-gcc -std=c11 -O2 -Wall -Wextra -Werror -fsigned-char -fexceptions -shared -fPIC \
		-fvisibility=hidden -D_GNU_SOURCE -Icsrc -isystem $(PYTHON_INCLUDE) -isystem $(CUDA_INCLUDE) \
		$(filter %.c,$(EXTENSION_FILES)) -o build/aarch64.so

# One at a time, since builds share this directory; and all of them, even after a failure.
test-versions:
	@failed=; for pair in $(VERSIONS); do $(MAKE) test-version-$$pair || failed="$$failed $$pair"; done; \
		[ -z "$$failed" ] || { echo "The suite failed on:$$failed"; exit 1; }

test-version-%: $(ENVS)/%/conda-meta/history
	$(MAKE) pytest VENV=$(ENVS)/$* TORCH='torch==$(call torch_of,$*).*'

test-installs: $(VENV)/.extra-test
	TORCH='$(TORCH)' $(BIN)/python -m pytest -q tests/installation/installs.py $(PYTEST_ARGS)

wheels:
	for python in $(WHEEL_PYTHONS); do $(MAKE) wheel-$$python || exit; done

# `build` works on a fresh copy of the source. auditwheel fails if the wheel needs a newer system.
wheel-%: $(ENVS)/wheel-%/conda-meta/history
	rm -rf build/$@ && mkdir -p build/$@
	export PATH=$(abspath $(ENVS)/$@/bin):$$PATH CC=$(MACHINE)-conda-linux-gnu-gcc; \
		LDSHARED="$$CC -shared" TORCHMEM_ASSERTIONS= python -m build -qq --outdir build/$@ && \
		auditwheel repair --strip --only-plat --plat manylinux_2_28_$(MACHINE) -w dist build/$@/*.whl

# Needs clang with libFuzzer. For a longer run: make fuzz FUZZ_ARGS='--seconds 3600 --seed 2'
fuzz: $(VENV)/.extra-test
	$(MAKE) -j$(JOBS) -f tests/fuzz/fuzzers.mk
	PYTHONPATH=tests $(BIN)/python tests/fuzz/fuzz.py --jobs $(JOBS) $(FUZZ_ARGS)

lint: $(VENV)/.extra-test $(VENV)/.extra-lint
	$(BIN)/ruff check --quiet .
	$(BIN)/ruff format --quiet --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(C_FILES)

# clang-tidy takes minutes, so it is apart from `make test`, and checks only what has changed.
tidy: $(VENV)/.extra-test $(VENV)/.extra-lint
	$(MAKE) -k -j$(JOBS) --output-sync $(patsubst %,$(VENV)/tidy/%.passed,$(filter %.c,$(EXTENSION_FILES)))

$(VENV)/tidy/%.passed: % .clang-tidy $(filter %.h,$(EXTENSION_FILES))
	$(BIN)/clang-tidy --quiet $< -- -std=c11 -D_GNU_SOURCE -fno-caret-diagnostics -Icsrc \
		-isystem $(PYTHON_INCLUDE) -isystem $(CUDA_INCLUDE) -Xclang -analyzer-config -Xclang max-nodes=75000
	mkdir -p $(@D) && touch $@

format: $(VENV)/.extra-lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(C_FILES)

clean:
	rm -rf $(VENV) $(ENVS) build dist python/*.egg-info python/torchmem/*.so

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# conda-forge's build of torch 2.14 leaves a program that DataLoader needs without its permission.
$(ENVS)/%/conda-meta/history:
	$(CONDA_CREATE) pip python=$(call python_of,$*) 'pytorch=$(call torch_of,$*).*=cpu*'
	chmod +x $(ENVS)/$*/bin/torch_shm_manager

# This compiler links against glibc 2.28 on any machine, so a wheel needs no container.
$(ENVS)/wheel-%/conda-meta/history:
	$(CONDA_CREATE) pip python=$* gcc_impl_linux-$(MACHINE:x86_64=64)=13 \
		sysroot_linux-$(MACHINE:x86_64=64)=2.28
	$(ENVS)/wheel-$*/bin/python -m pip install --quiet auditwheel build patchelf

# Only torch is installed here. Everything else, the built extension too, comes from $(VENV).
$(ENVS)/cuda/.torch:
	echo 'Installing $(CUDA_TORCH) in $(@D)'
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile '$(CUDA_TORCH)'
	for site in $(@D)/lib/python*/site-packages; do \
		echo "import site; site.addsitedir('$(abspath $(VENV))$${site#$(@D)}')" > $$site/shared.pth; done
	touch $@

# Emulation is slow, so this machine's Python installs the packages and compiles their bytecode.
$(ARM)/.packages: pyproject.toml | $(VENV)/.extra-test
	echo 'Installing Python and $(ARM_TORCH) for aarch64 in $(ARM)'
	rm -rf $(ARM)
	$(EMULATE) set-up
	$(EMULATE) $(ARM)/root/usr/bin/python3 -m venv --without-pip $(ARM)/venv
	$(BIN)/python -m pip install --quiet --target $(ARM)/venv/lib/python3.*/site-packages \
		--python-version $$(basename $(ARM)/venv/lib/python3.* | tr -d a-z) --only-binary :all: \
		$(foreach glibc,2014 $(shell seq -f _2_%g 17 28),--platform manylinux$(glibc)_aarch64) \
		'$(ARM_TORCH)' $(ARM_PACKAGES)
	$(BIN)/python -m compileall -qq -j0 $(ARM)/root/usr/lib/python3.* || true
	touch $@

$(ARM)/.built: $(ARM)/.packages setup.py $(EXTENSION_FILES)
	TORCHMEM_WERROR=1 $(EMULATE) $(ARM)/venv/bin/python -m pip install --quiet --no-deps \
		--no-build-isolation --editable .
	touch $@

# Rewritten only when TORCH changes, so that a new requirement is installed and an old one is not.
$(VENV)/.torch: FORCE | $(BIN)/python
	@[ "$$(cat $@ 2>/dev/null)" = '$(TORCH)' ] || { echo 'Installing $(TORCH) in $(VENV)'; \
		$(BIN)/python -m pip install --quiet '$(TORCH)' && echo '$(TORCH)' > $@; }

$(VENV)/.built: $(VENV)/.torch pyproject.toml setup.py $(EXTENSION_FILES)
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

# Installing `.[NAME]` would build the extension again.
$(VENV)/.extra-%: pyproject.toml | $(VENV)/.built
	$(BIN)/python -c '$(PRINT_EXTRA)' $* > $@.txt
	$(BIN)/python -m pip install --quiet --requirement $@.txt
	@touch $@
