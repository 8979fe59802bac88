package policy

import (
	"fmt"
	"math/big"
	"regexp"
	"strconv"
	"strings"
	"time"
)

const (
	day  = 24 * time.Hour
	year = 365 * day

	maxQuantityLength = 64
)

var (
	quantityPattern = regexp.MustCompile(`^(\d+(?:\.\d+)?|\.\d+)\s*([a-zA-Z]*)$`)
	durationPart    = regexp.MustCompile(`^(\d+(?:\.\d+)?|\.\d+)\s*([a-z]+)\s*`)
	groupedDigits   = regexp.MustCompile(`\d[,'_\s\p{Zs}]\d`)

	multipliers = map[string]int64{"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
	// Only sizes and bandwidths come in powers of two.
	binaryMultipliers = map[string]int64{"ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30, "ti": 1 << 40}

	timeUnits = map[string]time.Duration{
		"ms": time.Millisecond,
		"s":  time.Second, "sec": time.Second, "secs": time.Second, "second": time.Second, "seconds": time.Second,
		"m": time.Minute, "min": time.Minute, "mins": time.Minute, "minute": time.Minute, "minutes": time.Minute,
		"h": time.Hour, "hr": time.Hour, "hrs": time.Hour, "hour": time.Hour, "hours": time.Hour,
		"d": day, "day": day, "days": day,
		"w": 7 * day, "week": 7 * day, "weeks": 7 * day,
		"y": year, "year": year, "years": year,
	}
)

// ParseRate reads a packet rate such as 100/s, 30/min, 5/10s, 0.5/s, 50k/s or 1000pps.
// It accepts 1/hour to 100M/s.
func ParseRate(text string) (Rate, error) {
	fail := failure[Rate]("rate", text)
	lower := strings.ToLower(squeezed(text))
	if count, ok := strings.CutSuffix(lower, "pps"); ok {
		lower = count + "/s"
	}
	if strings.HasSuffix(lower, "bps") || strings.Contains(lower, "bit") || strings.Contains(lower, "byte") || strings.Contains(lower, "b/") {
		return fail("is a bandwidth, and a rate counts packets; write 1000/s, or use the bandwidth key of a policy file")
	}
	amount, period, hasPeriod := strings.Cut(lower, "/")
	amount = strings.TrimSpace(strings.TrimSuffix(strings.TrimSpace(amount), "packets"))
	count, ok := parseScaled(amount)
	if !ok {
		return fail(unreadable(text, "100/s, 30/min, 5/10s or 50k/s"))
	}
	if !hasPeriod {
		return fail(fmt.Sprintf("has no unit; write %s/s or %[1]s/min", squeezed(text)))
	}
	per, ok := parsePeriod(period)
	if !ok {
		return fail("has an unknown period; write /s, /min, /hour or a span such as /10s")
	}
	switch perSecond := inOneSecond(count, per); {
	case count.Sign() == 0:
		return fail("would pass nothing; the lowest rate is 1/hour, and deny shuts addresses out")
	case perSecond.Cmp(big.NewRat(1, 3600)) < 0:
		return fail("is too low; the lowest rate is 1/hour")
	case perSecond.Cmp(big.NewRat(100e6, 1)) > 0:
		return fail("is too high; the highest rate is 100M/s")
	}
	rate, ok := exactRate(count, per)
	if !ok {
		return fail("has too many digits or too long a period; round it")
	}
	return rate, nil
}

// ParseBandwidth reads a bandwidth such as 100Mbit/s or 4MB/s as a rate of bytes.
// It accepts 1kbit/s to 400Gbit/s, and refuses units that could mean either bits or bytes.
func ParseBandwidth(text string) (Rate, error) {
	fail := failure[Rate]("bandwidth", text)
	amount, period, hasPeriod := strings.Cut(squeezed(text), "/")
	if strings.HasSuffix(strings.ToLower(amount), "bps") {
		// tc reads mbps as megabytes, and most people as megabits.
		amount = amount[:len(amount)-len("bps")] + "b"
	}
	size, problem := parseBytes(amount, "/s")
	if problem != "" {
		return fail(problem)
	}
	if !hasPeriod {
		return fail(fmt.Sprintf("has no period; write %s/s", amount))
	}
	per, ok := parsePeriod(period)
	if !ok {
		return fail("has an unknown period; write /s")
	}
	perSecond := inOneSecond(size, per)
	if perSecond.Cmp(big.NewRat(1e3, 8)) < 0 {
		return fail("is too low; the lowest bandwidth is 1kbit/s")
	}
	if perSecond.Cmp(big.NewRat(400e9, 8)) > 0 {
		return fail("is too high; the highest bandwidth is 400Gbit/s")
	}
	rate, ok := exactRate(perSecond, time.Second)
	if !ok {
		return fail("has too many digits; round it")
	}
	return rate, nil
}

// ParseCount reads a whole number of at least 1, such as 400, 10k or 1.5M.
func ParseCount(text string) (uint64, error) { return parseCount("count", text) }

func parseCount(what, text string) (uint64, error) {
	fail := failure[uint64](what, text)
	count, ok := parseScaled(text)
	switch {
	case !ok:
		return fail(unreadable(text, "a number such as 400 or 10k"))
	case count.Sign() == 0 || !count.IsInt():
		return fail("must be a whole number, 1 or more")
	case !count.Num().IsInt64():
		return fail("is too large; write a smaller number")
	}
	return count.Num().Uint64(), nil
}

// ParseSize reads a size such as 4MB, 64KiB or 32Mbit as a number of bytes.
func ParseSize(text string) (uint64, error) { return parseSize("size", text) }

func parseSize(what, text string) (uint64, error) {
	fail := failure[uint64](what, text)
	if strings.Contains(text, "/") {
		return fail("is a rate; write a size such as 4MB")
	}
	size, problem := parseBytes(text, "")
	if problem != "" {
		return fail(problem)
	}
	whole := new(big.Int).Quo(size.Num(), size.Denom())
	if !whole.IsInt64() {
		return fail("is too large; write a smaller size")
	}
	return whole.Uint64(), nil
}

// ParseDuration reads a positive span of time such as 90s, 10m, 1h30m or 7d, up to 100 years.
func ParseDuration(text string) (time.Duration, error) { return parseDuration("duration", text) }

func parseDuration(what, text string) (time.Duration, error) {
	fail := failure[time.Duration](what, text)
	rest := strings.ToLower(squeezed(text))
	if _, unit, ok := splitQuantity(rest); ok && unit == "" {
		return fail(fmt.Sprintf("has no unit; write %ss, %[1]sm or %[1]sh", rest))
	}
	total := new(big.Rat)
	for first := true; first || rest != ""; first = false {
		part := durationPart.FindStringSubmatch(rest)
		if part == nil || timeUnits[part[2]] == 0 || len(rest) > maxQuantityLength {
			return fail(unreadable(text, "30s, 10m, 1h or 7d"))
		}
		count, _ := new(big.Rat).SetString(part[1])
		total.Add(total, scale(count, int64(timeUnits[part[2]]), 1))
		rest = rest[len(part[0]):]
	}
	if total.Cmp(big.NewRat(int64(100*year), 1)) > 0 {
		return fail("is too long; the longest is 100y")
	}
	span := time.Duration(new(big.Int).Quo(total.Num(), total.Denom()).Int64())
	if span < time.Millisecond {
		return fail("is too short; write at least 1ms")
	}
	return span.Truncate(time.Millisecond), nil
}

// failure returns a function that words an error about text, which was meant to be a what.
func failure[T any](what, text string) func(problem string) (T, error) {
	return func(problem string) (T, error) {
		var zero T
		return zero, fmt.Errorf("%s %s %s", what, quote(text), problem)
	}
}

func unreadable(text, examples string) string {
	if groupedDigits.MatchString(text) {
		return "has a separator among its digits; write 1500 or 1.5k for thousands, and a point for decimals"
	}
	return "cannot be read; write " + examples
}

func splitQuantity(text string) (number, unit string, ok bool) {
	if len(text) > maxQuantityLength {
		return "", "", false
	}
	parts := quantityPattern.FindStringSubmatch(squeezed(text))
	if parts == nil {
		return "", "", false
	}
	return parts[1], parts[2], true
}

func parseScaled(text string) (*big.Rat, bool) {
	number, unit, ok := splitQuantity(text)
	multiplier := multipliers[strings.ToLower(unit)]
	if !ok || multiplier == 0 {
		return nil, false
	}
	count, _ := new(big.Rat).SetString(number)
	return scale(count, multiplier, 1), true
}

// parseBytes reads an amount of bits or bytes. Its advice ends each unit with suffix.
func parseBytes(text, suffix string) (size *big.Rat, problem string) {
	examples := fmt.Sprintf("100Mbit%s or 4MB%[1]s", suffix)
	number, unit, ok := splitQuantity(text)
	if !ok {
		return nil, unreadable(text, examples)
	}
	prefix, perByte := strings.ToLower(unit), int64(0)
	for _, name := range []string{"bits", "bit", "bytes", "byte", "b"} {
		if rest, found := strings.CutSuffix(prefix, name); found {
			switch prefix = rest; {
			case strings.HasPrefix(name, "bit"):
				perByte = 8
			case name != "b" || strings.HasSuffix(unit, "B"):
				perByte = 1
			}
			break
		}
	}
	multiplier := max(multipliers[prefix], binaryMultipliers[prefix])
	if multiplier == 0 {
		return nil, "has an unknown unit; write " + examples
	}
	if perByte == 0 {
		amount := number + strings.NewReplacer("m", "M", "g", "G", "t", "T").Replace(prefix)
		return nil, fmt.Sprintf("could mean bits or bytes; write %sbit%s or %[1]sB%[2]s", amount, suffix)
	}
	size, _ = new(big.Rat).SetString(number)
	return scale(size, multiplier, perByte), ""
}

// parsePeriod reads what follows the slash of a rate: "s", "min" or "10s".
func parsePeriod(text string) (time.Duration, bool) {
	if unit, ok := timeUnits[strings.ToLower(squeezed(text))]; ok {
		return unit, true
	}
	period, err := ParseDuration(text)
	return period, err == nil
}

func scale(value *big.Rat, times, over int64) *big.Rat {
	return new(big.Rat).Mul(value, big.NewRat(times, over))
}

func inOneSecond(amount *big.Rat, per time.Duration) *big.Rat {
	return scale(amount, int64(time.Second), int64(per))
}

// exactRate stretches the period until it holds a whole number of tokens.
func exactRate(amount *big.Rat, per time.Duration) (Rate, bool) {
	stretched := new(big.Int).Mul(amount.Denom(), big.NewInt(int64(per)))
	if !amount.Num().IsInt64() || stretched.Cmp(big.NewInt(int64(year))) > 0 {
		return Rate{}, false
	}
	return Rate{Tokens: amount.Num().Uint64(), Per: time.Duration(stretched.Int64())}, true
}

// String returns a packet rate in the form that [ParseRate] reads.
func (r Rate) String() string { return FormatCount(r.Tokens) + "/" + formatPeriod(r.Per) }

// Bandwidth returns a rate of bytes in the form that [ParseBandwidth] reads.
func (r Rate) Bandwidth() string {
	if r.Per > 0 {
		if bits := scale(r.exactPerSecond(), 8, 1); bits.IsInt() {
			return shorten(bits.Num().Uint64(), 1000) + "bit/s"
		}
	}
	return FormatSize(r.Tokens) + "/" + formatPeriod(r.Per)
}

func (r Rate) exactPerSecond() *big.Rat { return inOneSecond(new(big.Rat).SetUint64(r.Tokens), r.Per) }

func formatPeriod(per time.Duration) string {
	switch per {
	case time.Second:
		return "s"
	case time.Minute:
		return "min"
	case time.Hour:
		return "hour"
	default:
		return FormatDuration(per)
	}
}

// FormatCount returns an exact count in the form that [ParseCount] reads, such as 2000 or 10k.
func FormatCount(count uint64) string { return shorten(count, 10_000) }

// FormatSize returns an exact number of bytes in the form that [ParseSize] reads.
func FormatSize(size uint64) string {
	if size%1000 != 0 {
		for i, unit := range []string{"GiB", "MiB", "KiB"} {
			if step := uint64(1) << (30 - 10*i); size%step == 0 {
				return strconv.FormatUint(size/step, 10) + unit
			}
		}
	}
	return FormatCount(size) + "B"
}

// shorten writes a round number of at least from with k, M or G, and with one decimal at most.
func shorten(number, from uint64) string {
	step := uint64(1e9)
	for _, unit := range []string{"G", "M", "k"} {
		if number >= max(from, step) && number%(step/10) == 0 {
			return strings.TrimSuffix(fmt.Sprintf("%d.%d", number/step, number%step/(step/10)), ".0") + unit
		}
		step /= 1000
	}
	return strconv.FormatUint(number, 10)
}

// FormatDuration returns a span in its largest whole unit, in the form that [ParseDuration] reads.
func FormatDuration(span time.Duration) string {
	for _, name := range []string{"d", "h", "m", "s", "ms"} {
		if unit := timeUnits[name]; span >= unit && span%unit == 0 {
			return fmt.Sprintf("%d%s", span/unit, name)
		}
	}
	return span.String()
}
