// Package weir holds the directive that compiles the C data path. The objects are committed, so
// building needs only Go; regenerating them needs clang 19 and libbpf's headers.
package weir

//go:generate go tool bpf2go -cc clang-19 -strip llvm-strip-19 -target bpfel -go-package xdp -output-dir internal/xdp -output-stem weir -type address -type change -type list -type constants -type internal_rule -type family -type meter_kind -type reason -type standing -type connection -type feature -type pace -type sets -type tier -type captured Weir bpf/weir.c -- -O2 -mcpu=v3 -Wall -Werror -I/usr/include/x86_64-linux-gnu -I/usr/include/aarch64-linux-gnu
