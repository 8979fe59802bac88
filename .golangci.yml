version: "2"

run:
  build-tags: [vm]
  allow-serial-runners: true

linters:
  default: standard
  enable:
    - bidichk
    - bodyclose
    - copyloopvar
    - dupl
    - durationcheck
    - errname
    - errorlint
    - exhaustive
    - gocognit
    - gocritic
    - intrange
    - makezero
    - misspell
    - modernize
    - nilerr
    - nolintlint
    - predeclared
    - revive
    - thelper
    - unconvert
    - unparam
    - usestdlibvars
    - usetesting
    - wastedassign
  settings:
    errcheck:
      exclude-functions: [fmt.Fprint, fmt.Fprintf, fmt.Fprintln]
    exhaustive:
      default-signifies-exhaustive: true
    gocognit:
      min-complexity: 35
    nolintlint:
      require-explanation: true
      require-specific: true
    thelper:
      test: {begin: false}
  exclusions:
    rules:
      # Closing a socket, a BPF object or a file that was only read has no error to act on.
      - linters: [errcheck]
        source: '(defer |Cleanup\(func\(\) \{ )[\w.()]+\.Close\('

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/weir-xdp/weir]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
