# docs/development.md describes each target.

GOLANGCI_VERSION := v2.15.0
NFPM_VERSION := v2.45.2

export PREFIX ?= /usr/local
export DESTDIR
VERSION ?= $(shell scripts/version.sh)
ARCHES ?= amd64 arm64

export WEIR_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/weir
export CGO_ENABLED := 0

GOLANGCI := $(WEIR_CACHE)/golangci-lint-$(GOLANGCI_VERSION)/golangci-lint
export NFPM := $(WEIR_CACHE)/nfpm-$(NFPM_VERSION)/nfpm
KERNELS ?= 6.1-amd64 6.12-amd64 6.1-arm64
KERNEL_PACKAGES ?= ./test/devices/... ./pkg/loader/... ./internal/testbed/...
LINT_PACKAGES ?= ./...
AS_ROOT := -exec "'$(CURDIR)/scripts/as-root.sh'"

.PHONY: build install uninstall dist demo test test-kernels test-install test-systemd soak
.PHONY: bench bench-packets bench-peers bench-commands generate lint check-generated nfpm clean
.NOTPARALLEL:

build:
	scripts/build.sh bin/weir $(VERSION)

install: build
	@scripts/install-weir.sh install $(VERSION)

uninstall:
	@scripts/install-weir.sh uninstall

dist: $(NFPM)
	scripts/dist.sh dist $(VERSION) $(ARCHES)

demo: build
	scripts/as-root.sh bin/weir demo

test:
	@scripts/install.sh test
	scripts/test.sh $(TESTFLAGS)

test-kernels:
	@scripts/install.sh kernels
	test/vm/test.sh "$(KERNELS)" $(TESTFLAGS) $(KERNEL_PACKAGES)

test-install: dist
	@scripts/install.sh packages
	test/install/packages.sh

test-systemd: $(NFPM)
	@scripts/install.sh kernels
	test/install/systemd.sh

soak:
	@scripts/install.sh test
	go test $(AS_ROOT) -v -count=1 -timeout 20m ./test/soak -soak 10m

bench: bench-packets bench-peers bench-commands

bench-packets:
	go run $(AS_ROOT) ./test/bench -chart docs/speed.svg $(BENCHFLAGS)

bench-peers:
	@scripts/install.sh test
	go run $(AS_ROOT) ./test/bench/peers

bench-commands:
	@scripts/install.sh test
	go test $(AS_ROOT) -run '^$$' -bench . -benchtime 5x -timeout 30m ./test/bench/commands
	go test $(AS_ROOT) -run '^$$' -bench . -benchtime 9x ./test/wire
	go test $(AS_ROOT) -run '^$$' -bench . -benchtime 1x -p 1 ./pkg/loader ./test/observe ./test/fleet ./internal/fleet

generate:
	@scripts/install.sh generate
	go generate ./...

lint: $(GOLANGCI)
	@scripts/install.sh lint
	go vet -tags vm $(LINT_PACKAGES)
	$(GOLANGCI) run $(LINT_PACKAGES)
	find . -name '*.[ch]' -exec clang-format-19 --dry-run --Werror {} +
	find . -name '*.sh' -exec shellcheck .ci/run {} +

check-generated:
	@scripts/install.sh generate
	scripts/check-generated.sh
	go mod tidy -diff

clean:
	rm -rf bin dist

nfpm: $(NFPM)

$(GOLANGCI):
	@echo "building golangci-lint $(GOLANGCI_VERSION) into $(@D)"
	GOBIN=$(@D) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(GOLANGCI_VERSION)

$(NFPM):
	@echo "building nfpm $(NFPM_VERSION) into $(@D)"
	GOBIN=$(@D) go install github.com/goreleaser/nfpm/v2/cmd/nfpm@$(NFPM_VERSION)
