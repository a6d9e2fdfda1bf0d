# Building and testing need Go and a C compiler. `kernels` also needs nvcc 12.9, on the path or in
# $CUDA_HOME, and `lint` needs golangci-lint 2, clang-format, ruff and mypy. The RDMA targets need Debian and
# QEMU, and name the packages that are missing.

C_SOURCES = $(shell git ls-files '*.c' '*.h' '*.cu' '*.cuh' ':!device/include/ibchan/layout.h' ':!*/layout.cuh')
PYTHON_SOURCES = $(shell git ls-files '*.py')
SWEEP = --ranks 2 --in-process -b 1K -e 16M -f 4

.PHONY: build capi capi-shim dist api check-api run bench bench-gpu bench-programs test test-large test-race test-install test-rdma rdma-run put-vs-perftest validate-ibgda lint cross kernels bare-kernels generate clean

build:
	go build -o bin/ibchan ./cmd/ibchan

# The NCCL-compatible library, and the Go core that it loads from the same folder.
LIB ?= lib
capi: capi-shim
	go build -buildmode=c-shared -o $(LIB)/libibchan_core.so ./capi && rm $(LIB)/libibchan_core.h

capi-shim:
	mkdir -p $(LIB)
	$(CC) -shared -fPIC -O2 -Wall -Wextra -D_GNU_SOURCE -fvisibility=hidden -pthread $(CFLAGS) capi/shim/*.c \
		-Wl,-soname,libnccl.so.2 -Wl,-Bsymbolic -Wl,-z,nodelete -ldl -o $(LIB)/libibchan_nccl.so
	ln -sf libibchan_nccl.so $(LIB)/libnccl.so.2

# The last commit as a module zip, in a folder that serves as GOPROXY=file://$PWD/dist. It prints the version:
# VERSION=, or else the commit's tag or pseudo-version.
DIST ?= dist
dist:
	@scripts/dist "$(DIST)" "$(VERSION)"

# Rewrites the records in api, which the tests compare with the source. See docs/compatibility.md.
api:
	go test -vet=off -run '^TestRecordOf' ./internal/e2e/apitest ./cmd/ibchan ./capi -update

# Compares the Go API with its records, by apidiff.
check-api:
	scripts/apidiff

# Checked sweeps, on a GPU if there is one: through mapped memory, through the NIC, and on the model of mlx5.
run: build
	bin/ibchan bench reduce_scatter $(SWEEP)
	bin/ibchan bench all_gather $(SWEEP) --transport ibrc
	bin/ibchan bench all_gather $(SWEEP) --transport ibgda --nic tcp

# These remake the sweeps' tables and plots in docs/performance.md, and print the docs' other figures.
# They need an idle host: the first with Open MPI, UCX and the RDMA guest, and the second with one GPU, MPS, nvcc,
# PyTorch, and NCCL in $IBCHAN_LIBNCCL and $NCCL_HOME. The tables take the C library from lib, whatever LIB is.
# For a host without Go, make the programs elsewhere, copy bin and lib, and add `-o bench-programs -o bare-kernels`.
bench: bench-programs
	bin/figures host
	cd collectives && ../bin/collectives.test $(BENCHMARK) 'Profiler$$/host' -test.benchtime 3s -test.count 3
	IBCHAN_TEST_IDLE=10s bin/ibchan.test -test.v -test.run IdleOnHostMemory
	bin/ibchan.test $(BENCHMARK) FailoverCost
	for test in put write_pages read_pages; do TEST=$$test scripts/put-vs-perftest 5 || exit; done
	scripts/pages-vs-ucx 3
	cd transfer && ../bin/transfer.test $(BENCHMARK) 'Post100000Pages|IdlePeers' -test.benchtime 10x

bench-gpu: bench-programs bare-kernels
	@echo get_server_list | nvidia-cuda-mps-control >/dev/null || { echo "start nvidia-cuda-mps-control -d first" >&2; exit 1; }
	bin/figures gpu
	scripts/model-sweeps $(LIB)
	cd collectives && ../bin/collectives.test $(BENCHMARK) '(Check|Profiler)$$/gpu' -test.benchtime 30x
	cd collectives && ../bin/collectives.test $(BENCHMARK) Executor -test.benchtime 10x
	cd device && ../bin/device.test $(BENCHMARK) Post -test.benchtime 200x
	cd transfer && ../bin/transfer.test $(BENCHMARK) PagesOnGPU -test.benchtime 10x
	bin/ibchan.test -test.v -test.run IdleOnGPUs
	cd capi && IBCHAN_TEST_CAPI=$(abspath $(LIB)) ../bin/capi.test $(BENCHMARK) Call -test.benchtime 3x
	scripts/pytorch-vs-nccl $(LIB)

BENCHMARK = -test.run '^$$' -test.bench
bench-programs: build capi
	go build -o bin/ ./internal/cmd/figures
	go test -c -o bin/ . ./capi ./collectives ./device ./transfer

# How many packages to test at once. Several of them fill a GPU, and on a crowded host deadlines pass.
TEST_JOBS ?= $(if $(wildcard /dev/nvidiactl /dev/dxg),1,2)

# `lint` runs go vet.
test:
	go test -p $(TEST_JOBS) -vet=off ./...

# The cases that `test` skips because they take up to 9 GiB.
test-large:
	IBCHAN_TEST_LARGE=1 go test -vet=off -run '^TestLargeOddCount/^host-nvl$$/^8-ranks|^TestAllGatherBeyond32Bits/^host|^TestPutBeyond32Bits' .

# The library's packages that start goroutines or are called from several, and the stress test.
RACED ?= . ./channel ./collectives ./transfer ./proxy ./nvl ./trace ./ib/tcp ./ib/sim ./ib/mlx5 ./ib/verbs \
	$(addprefix ./internal/,auth bootstrap events fault fdpass cli/launch e2e/stresstest)
# These tests are of builds, scripts, tables, limits and the system's resources.
UNRACED := BuildsQuietly|AutoChooses|BadUsage|LimitsOfTheGPU|LargeJob|IdleOn|EightRanks|FullShm|LeaveNoFiles
# These repeat one thing many times, mostly in mapped memory, which the detector does not see.
UNRACED := $(UNRACED)|Results|CrossTheirWraps|PassEveryWidth|QueuesWrap|ManyThroughFour|FollowsItsPayload|SlotsArriveWhole
# These move many megabytes, which takes the detector long.
UNRACED := $(UNRACED)|BothWaysAtOnce|AllocatedForAPage|PagesOnStandIn|IsStriped|RandomPages
# These are of arithmetic, of the choice of algorithms and links, or of long waits. Other tests race the same goroutines.
UNRACED := $(UNRACED)|Deterministic|Chain|Average|AutoAdds|NoPreference|UsersPlans|PlansLoad|LimitsOfAPlan|LargeTiles|LargeSlots|ManyTransfers|TwoLevelAllToAllV
UNRACED := $(UNRACED)|FewestBytes|KeepsToRails|LinksOnlyNeighbours|LinksEveryone|TakesAQuarter|DefaultSlots|BarrierHolds|SecretsOfHomes|BadRoutes|LaterRound
# The detector cannot follow the order that the queues of the real provider give.
UNRACED := $(UNRACED)|Provider(Conformance|Writes|Reads|Reaches)

test-race:
	go test -p $(TEST_JOBS) -race -vet=off -skip '^Test.*($(UNRACED))' $(RACED)

# Fetches, builds and runs the last commit as a new user would.
test-install:
	scripts/test-install

# The tests named TestRDMA*, on real verbs in a guest with two Soft-RoCE devices.
test-rdma:
	scripts/test-rdma

# Any shell command in that guest: make rdma-run CMD='ibchan doctor'. Make expands nothing in it.
unexport CMD
rdma-run: export GUEST_COMMAND := $(value CMD)
rdma-run: build
	@test -n "$$GUEST_COMMAND" || { echo "usage: make rdma-run CMD='ibchan doctor'" >&2; exit 2; }
	@scripts/rxe-guest bash -c 'PATH=$$PWD/bin:$$PATH; eval "$$1"' bash "$$GUEST_COMMAND"

put-vs-perftest: build
	scripts/put-vs-perftest

# Checks IBGDA on this host's ConnectX. NIC=tcp runs the same on the model.
validate-ibgda: build
	bin/ibchan doctor --validate --only ibgda $(if $(NIC),--nic $(NIC))

# The linter's cache holds absolute paths under keys that have none, so checkouts cannot share one.
lint: export GOLANGCI_LINT_CACHE := $(CURDIR)/.tools/lint-cache
lint:
	go vet ./...
	golangci-lint run ./...
	cd internal/cmd/reducegen && go vet ./... && golangci-lint run ./...
	clang-format --dry-run -Werror $(C_SOURCES)
	ruff check --no-cache $(PYTHON_SOURCES)
	mypy --cache-dir .tools/mypy-cache $(filter-out capi/testdata/%,$(PYTHON_SOURCES))

cross:
	CGO_ENABLED=0 go build -o /dev/null ./cmd/ibchan
	CGO_ENABLED=1 GOARCH=arm64 CC=aarch64-linux-gnu-gcc go build -gcflags='all=-N -l -dwarf=false' -o /dev/null ./cmd/ibchan

# Rebuilds the images whose code has changed. With CHECK_IMAGES=1 it fails on those instead.
kernels:
	go generate ./internal/abi
	go generate -run cubingen ./...

# The kernels without the comparison of calls, and without the profiler's hooks, for the benchmarks of what those cost.
bare-kernels:
	mkdir -p bin/bare
	for header in unchecked unmetered; do for kernel in direct executor ll; do \
		$(if $(CUDA_HOME),$(CUDA_HOME)/bin/)nvcc -ccbin=g++ -fatbin -std=c++17 -O3 -fmad=false \
			-arch=$(if $(CUDA_SM),sm_$(CUDA_SM),native) -I device/include -include collectives/testdata/$$header.cuh \
			-o bin/bare/$$header.$$kernel.fatbin collectives/kernels/$$kernel.cu || exit; \
	done; done

generate: kernels
	go generate ./internal/reduce

clean:
	rm -rf bin lib dist
