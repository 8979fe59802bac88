// Package render turns numbers, tables and users' text into what a person reads in a terminal.
package render

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"
)

// Count returns an exact number with its thousands marked: 1,234,567.
func Count[N int | uint64](n N) string {
	digits := fmt.Sprint(n)
	for at := len(digits) - 3; at > 0 && digits[at-1] != '-'; at -= 3 {
		digits = digits[:at] + "," + digits[at:]
	}
	return digits
}

// Counted returns a count with its noun: 1 entry, 1,200 entries.
func Counted[N int | uint64](n N, one, many string) string {
	if n == 1 {
		return "1 " + one
	}
	return Count(n) + " " + many
}

// Short returns a number to three figures: 0.5, 999, 1.23k, 45M.
func Short(n float64) string {
	figures, prefix := scale(n)
	return figures + prefix
}

// Rate returns a number of things a second: 1.23k/s.
func Rate(perSecond float64) string { return Short(perSecond) + "/s" }

// Bytes returns a size in powers of 1000: 512 B, 1.23 MB.
func Bytes(n uint64) string {
	figures, prefix := scale(float64(n))
	return figures + " " + prefix + "B"
}

// Bandwidth returns a number of bytes a second in bits, as links are measured: 94.1 Mbit/s.
func Bandwidth(bytesPerSecond float64) string {
	figures, prefix := scale(bytesPerSecond * 8)
	return figures + " " + prefix + "bit/s"
}

// Percent returns a share to a tenth, and says 0% or 100% only when that is exact.
func Percent(part, whole float64) string {
	switch {
	case part <= 0 || whole <= 0:
		return "0%"
	case part >= whole:
		return "100%"
	}
	return strconv.FormatFloat(min(max(100*part/whole, 0.1), 99.9), 'f', 1, 64) + "%"
}

func scale(n float64) (figures, prefix string) {
	prefixes := []string{"", "k", "M", "G", "T", "P", "E"}
	for math.Abs(n) >= 999.5 && len(prefixes) > 1 {
		n, prefixes = n/1000, prefixes[1:]
	}
	return strconv.FormatFloat(n, 'g', 3, 64), prefixes[0]
}

// Duration returns a span in its two largest units: 250ms, 1.5s, 42s, 5m 3s, 2h, 3d 4h.
// A negative span reads as none.
func Duration(span time.Duration) string {
	switch {
	case span <= 0:
		return "0s"
	case span < time.Millisecond:
		return span.Round(time.Microsecond).String()
	case span < time.Second:
		return span.Round(time.Millisecond).String()
	case span < 10*time.Second:
		return span.Round(100 * time.Millisecond).String()
	}
	sizes := []time.Duration{24 * time.Hour, time.Hour, time.Minute, time.Second}
	large := 0
	for large < len(sizes)-2 && span.Round(sizes[large+2]) < sizes[large] {
		large++
	}
	span = span.Round(sizes[large+1])
	var parts []string
	for unit := 0; span > 0; unit++ {
		if whole := span / sizes[unit]; whole > 0 {
			parts = append(parts, strconv.FormatInt(int64(whole), 10)+"dhms"[unit:unit+1])
		}
		span %= sizes[unit]
		span = span.Truncate(time.Second)
	}
	return strings.Join(parts, " ")
}
