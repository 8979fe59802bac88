package policy

import (
	"bytes"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/iotest"

	"golang.org/x/text/encoding/unicode"
)

func readEntries(r io.Reader, options ListOptions) (string, error) {
	var entries []Range
	_, err := ReadList(r, "list", options, func(entry Range) { entries = append(entries, entry) })
	return strings.Join(stringsOf(entries), " "), err
}

// savedForms returns text as various editors would save it.
func savedForms(t *testing.T, text string) []string {
	t.Helper()
	windows := strings.ReplaceAll(text, "\n", "\r\n")
	forms := []string{text, windows, "\ufeff" + windows, strings.ReplaceAll(text, "\n", "  \n"), strings.ReplaceAll(text, "\n", "\r")}
	for _, order := range []unicode.Endianness{unicode.LittleEndian, unicode.BigEndian} {
		wide, err := unicode.UTF16(order, unicode.UseBOM).NewEncoder().String(windows)
		if err != nil {
			t.Fatal(err)
		}
		forms = append(forms, wide)
	}
	return forms
}

var listForms = []struct{ name, text, want string }{
	{"plain", "# from 9.9.9.9\n\n192.0.2.1\n2001:DB8::/32\n192.0.2.1", "192.0.2.1 2001:db8::/32 192.0.2.1"},
	{"comments", "; head\n192.0.2.0/24 ; SBL1\n198.51.100.1#x\n// 9.9.9.9\n203.0.113.1 // 9.9.9.9\n", "192.0.2.0/24 198.51.100.1 203.0.113.1"},
	{"counts", "192.0.2.1\t10\n192.0.2.2\t9\n", "192.0.2.1 192.0.2.2"},
	{"csv", "Blocked, version 1.2\nday,ip\n02.01.2027 12:30:45,\"192.0.2.1\",x\n", "192.0.2.1"},
	{"semicolon csv", "ip;why\n192.0.2.1;scan\n", "192.0.2.1"},
	{"semicolon columns", "a;b;192.0.2.0;192.0.2.255\n;192.0.2.9\n", "192.0.2.0/24"},
	{"records", "Node AB12\nPublished 2024-03-11 13:07:19\nAddress 192.0.2.1 2024-03-12 08:10:51\nNode 12AB\n", "192.0.2.1"},
	{"start and end", "Start\tEnd\n192.0.2.0\t192.0.2.255\t24\t-\n", "192.0.2.0/24"},
	{"ipset", "create s bitmap:ip range 192.0.0.0-192.0.255.255\nadd s 192.0.2.0/25 timeout 5\n", "192.0.2.0/25"},
	{"labels", "A, Inc:192.0.2.1-192.0.2.9\nNet #2:192.0.2.20-192.0.2.30\nip:2001:db8::1\n", "192.0.2.1-192.0.2.9 192.0.2.20-192.0.2.30 2001:db8::1"},
	{"spaces", " 192.0.2.0 / 24\n192.0.2.1 - 192.0.2.9\n\u00a0192.0.2.1 – 192.0.2.5\n192.0.2.7 - - x\n", "192.0.2.0/24 192.0.2.1-192.0.2.9 192.0.2.1-192.0.2.5 192.0.2.7"},
	{"netmasks", "192.0.2.0/255.255.255.128\n192.0.2.0 255.255.255.0\n", "192.0.2.0/25 192.0.2.0/24"},
	{"ports", "192.0.2.1:8080\n[2001:db8::1]:443\n", "192.0.2.1 2001:db8::1"},
	{"mapped and host bits", "::ffff:192.0.2.1\n192.0.2.77/24\n", "192.0.2.1 192.0.2.0/24"},
	{"reserved short prefix", "224.0.0.0/3\nfc00::/7\n", "224.0.0.0/3 fc00::/7"},
	{"json", `{"version":"1.2.3","v4":["192.0.2.0/24"],"v6":["2001:db8::\/32"],"note":"192.0.2.9 is ours"}`, "192.0.2.0/24 2001:db8::/32"},
	{"json lines", "{\"cidr\":\"192.0.2.0/24\"}\n{\"type\":\"metadata\",\"size\":1}\n", "192.0.2.0/24"},
	{"json under comments", "# fetched daily\n\n// by cron\n[\"192.0.2.1\",\"192.0.2.3\"]", "192.0.2.1 192.0.2.3"},
	{"json keys", "[\n{\"192.0.2.1\": {\"hits\": 3}}]", "192.0.2.1"},
}

func TestListForms(t *testing.T) {
	for _, form := range listForms {
		for _, text := range savedForms(t, form.text) {
			got, err := readEntries(iotest.OneByteReader(strings.NewReader(text)), ListOptions{})
			if err != nil || got != form.want {
				t.Errorf("%s: %q gives %q, %v; want %q", form.name, text, got, err, form.want)
			}
		}
	}
}

func TestBadLists(t *testing.T) {
	for text, want := range map[string]string{
		"":                                    "holds no address",
		"# nothing\ncreate s hash:ip\n":       "holds no address",
		"192.0.2.1 5\nno address 7\n":         "list:2:1:",
		"x2001:db8::1 y":                      "list:1:1:",
		"a 192.0.2.1\nb http://192.0.2.2/\n":  "list:2:3:",
		`{"asn":1}`:                           "holds no address",
		"192.0.2.1\r\n192.0.2":                `list:2:1: "192.0.2" is not a whole address`,
		"add s 192.0.2.1\nadd s 19":           "list:2:7:",
		"2001:db8::1 5\n2001:db8:1 5":         "list:2:1:",
		"192.0.2.1\nexample.com\n":            "list:2:1:",
		"192.0.2.256\n192.0.2.0/33\n":         "list:2:1:",
		"192.0.2.0/":                          "prefix length",
		"192.0.2.1-":                          "not an address",
		"192.000.002.001":                     "leading zeros",
		"192.0.2.9-192.0.2.1":                 "ends before",
		"192.0.2.1-::1":                       "mixes",
		"fe80::1%eth0":                        "names an interface",
		"192.0.2.1 203.0.113.1":               "two entries",
		"192.0.2.0/24,203.0.113.0/24":         "two entries",
		"add s 192.0.2.1 nomatch":             "exception",
		"192.0.2.1\n!192.0.2.2 x\n":           "exception",
		"192.0.2.1\n203.0.113.0/2":            `list:2:1: "203.0.113.0/2" covers public`,
		"10.0.0.0/1":                          "--force",
		"2001:db8::1/12":                      "shorter than /16",
		"<html>\nYour IP: 192.0.2.1\n":        "HTML",
		"\x1f\x8b\x08\x00\n192.0.2.1":         "not text",
		"192.0.2.1\n192.0.2.\u009b2J":         `\u009b`,
		"[\n\"192.0.2.1\",\n\"192.0.2\"]":     "list:3:",
		"[\n\"192.0.2.1\",\n\"192.0":          "ends too soon",
		"[\"192.0.2.1\",":                     "ends too soon",
		"[\n\"192.0.2.1\"\n\n\"\"]":           "list:4: bad JSON",
		`["203.0.113.0/2"]`:                   "--force",
		`{"start":"1.0.0.0","end":"1.0.0.9"}`: "one end of a range",
		strings.Repeat("[", 100):              "nested",
		strings.Repeat("1.2.3\n", 100):        "list:20: too many errors",
	} {
		_, err := readEntries(strings.NewReader(text), ListOptions{})
		wantError(t, err, want)
	}
	if got, err := readEntries(strings.NewReader("203.0.113.0/2"), ListOptions{Force: true}); got != "192.0.0.0/2" {
		t.Errorf("forced: got %q, %v", got, err)
	}
}

type endless byte

func (e endless) Read(buffer []byte) (int, error) {
	return copy(buffer, bytes.Repeat([]byte{byte(e)}, len(buffer))), nil
}

func TestListLimits(t *testing.T) {
	_, err := readEntries(endless('x'), ListOptions{})
	wantError(t, err, "longer than 64 KiB")
	_, err = readEntries(io.MultiReader(strings.NewReader(`["`), endless('x')), ListOptions{})
	wantError(t, err, "longer than 1 MiB")

	dir := writeFiles(t, map[string]string{"huge": "", "two": "192.0.2.1\n192.0.2.2\n"})
	if err := os.Truncate(filepath.Join(dir, "huge"), MaxListSize+1); err != nil {
		t.Fatal(err)
	}
	_, _, err = Parse("p", []byte("deny: {file: huge}"), Options{Dir: dir})
	wantError(t, err, "larger than 1 GiB")

	for room, refused := range map[int]bool{4: true, 5: false} {
		p := parser{Options: Options{Dir: dir}, room: room}
		p.policy(p.root([]byte("{allow: [{file: two}, 192.0.2.9], deny: {file: two}}")))
		if strings.Contains(p.problems.Error(), "too many entries") != refused {
			t.Errorf("five entries with room for %d: %v", room, p.problems)
		}
	}
}

func TestWhere(t *testing.T) {
	const text = `{"items": [
		{"ip": "192.0.2.1", "service": "A", "region": "east"},
		{"ip": "192.0.2.2", "service": "B", "region": "east", "live": true},
		{"nested": {"region": "west", "ips": ["192.0.2.3", "192.0.2.4"]}, "service": "A"},
		{"ip": "192.0.2.5", "service": ["B", "C"]}]}`
	for want, where := range map[string]map[string]string{
		"192.0.2.1 192.0.2.3 192.0.2.4": {"service": "a"},
		"192.0.2.3 192.0.2.4":           {"service": "A", "region": "west"},
		"192.0.2.5":                     {"service": "C"},
		"192.0.2.2":                     {"live": "true"},
	} {
		if got, err := readEntries(strings.NewReader(text), ListOptions{Where: where}); got != want || err != nil {
			t.Errorf("%v: got %q, %v; want %q", where, got, err, want)
		}
	}
	nothing := ListOptions{Where: map[string]string{"service": "B", "region": "west"}}
	_, err := readEntries(strings.NewReader(text), nothing)
	wantError(t, err, "no address matches where")
	_, err = readEntries(strings.NewReader("192.0.2.1"), nothing)
	wantError(t, err, "this file is text")
}

func TestPublishedLists(t *testing.T) {
	const samples = "../../../shared/samples"
	index, err := os.ReadFile(filepath.Join(samples, "SOURCES.tsv"))
	if err != nil {
		t.Skip("no samples:", err)
	}
	checked := 0
	for line := range strings.Lines(string(index)) {
		columns := strings.Split(strings.TrimSpace(line), "\t")
		name, want := columns[0], columns[len(columns)-1]
		if !strings.HasPrefix(name, "lists/") {
			continue
		}
		checked++
		policy, _, err := Parse("p", []byte("allow: {file: "+name+"}"), Options{Dir: samples})
		switch {
		case want == "refused: it holds no address":
			wantError(t, err, name, "holds no address")
		case want == "refused: its last line is cut short":
			wantError(t, err, name, "not a whole address")
		case err != nil:
			t.Error(err)
		default:
			set := policy.Allow.Set()
			v4, v6 := set.CountPrefixes()
			if got := fmt.Sprintf("names %d IPv4 addresses; merged, %d IPv4 and %d IPv6 prefixes", set.CountIPv4(), v4, v6); got != want {
				t.Errorf("%s: got %q, want %q", name, got, want)
			}
		}
	}
	if checked == 0 {
		t.Error("the index names no list")
	}
}

func randomList(entries int, line func(*rand.Rand) string) []byte {
	random := rand.New(rand.NewPCG(5, 5))
	var text bytes.Buffer
	for range entries {
		text.WriteString(line(random) + "\n")
	}
	return text.Bytes()
}

func randomIPv4(random *rand.Rand) string { return addr4(random.Uint32()).String() }

func TestTextListsDoNotAllocateForEachLine(t *testing.T) {
	text := randomList(10_000, func(random *rand.Rand) string { return "add s " + randomIPv4(random) + "/30 timeout 5" })
	allocations := testing.AllocsPerRun(1, func() {
		if _, err := ReadList(bytes.NewReader(text), "list", ListOptions{}, func(Range) {}); err != nil {
			t.Fatal(err)
		}
	})
	if allocations > 100 {
		t.Errorf("%v allocations for 10,000 lines", allocations)
	}
}

func BenchmarkMillionEntries(b *testing.B) {
	for name, line := range map[string]func(*rand.Rand) string{
		"ipv4": randomIPv4,
		"ipv6": func(random *rand.Rand) string { return Uint128{Hi: 1<<61 | random.Uint64()>>3}.Addr().String() + "/64" },
		"json": func(random *rand.Rand) string { return `{"cidr":"` + randomIPv4(random) + `/32","rir":"arin"}` },
	} {
		b.Run(name, func(b *testing.B) {
			dir := writeFiles(b, map[string]string{"list": string(randomList(1e6, line))})
			b.ReportAllocs()
			for b.Loop() {
				if _, _, err := Parse("p", []byte("deny: {file: list}"), Options{Dir: dir}); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}

func BenchmarkPartition(b *testing.B) {
	for _, shape := range [][2]int{{1, 1e6}, {1000, 5000}} {
		b.Run(fmt.Sprintf("%dx%d", shape[0], shape[1]), func(b *testing.B) {
			random := rand.New(rand.NewPCG(6, 6))
			sets := make([]Set, shape[0])
			for i := range sets {
				var builder SetBuilder
				for range shape[1] {
					addr := addr4(random.Uint32())
					builder.Add(Range{addr, addr})
				}
				sets[i] = builder.Set()
			}
			b.ReportAllocs()
			for b.Loop() {
				Partition(sets)
			}
		})
	}
}
