// Command bench times weir beside a baseline limiter, and prints the results as Markdown tables.
package main

import (
	"flag"
	"fmt"
	"log"
	"os"
	"regexp"
	"slices"
)

func main() {
	only := flag.String("only", "", "time only the rows whose group or name matches this regular expression")
	runs := flag.Int("runs", 5, "runs to take the median of")
	packets := flag.Int("packets", 3_000_000, "packets in a run")
	picture := flag.String("chart", "", "draw the first table into this SVG file, unless -only leaves rows out")
	flag.Parse()
	log.SetFlags(0)
	filter, err := regexp.Compile(*only)
	if err != nil {
		log.Fatal(err)
	}

	var charted []cost
	for _, group := range []string{core, scaling, builtin, features} {
		rows := slices.DeleteFunc(workloads(), func(w workload) bool {
			return w.group != group || !filter.MatchString(w.group+": "+w.name)
		})
		if len(rows) > 0 {
			fmt.Printf("\n### %s\n\n| Workload | Other, ns | weir, ns | Ratio | Target |\n|---|--:|--:|--:|--:|\n", group)
		}
		for _, w := range rows {
			result, err := measure(w, *runs, *packets)
			if err != nil {
				log.Fatalf("%s: %v", w.name, err)
			}
			fmt.Println(result.row())
			if group == core {
				charted = append(charted, result)
			}
		}
	}
	if *picture != "" && *only == "" {
		if err := os.WriteFile(*picture, chart(charted), 0o644); err != nil {
			log.Fatal(err)
		}
	}
}

func (c cost) row() string {
	target := ""
	if c.target > 0 {
		target = fmt.Sprintf("%.2g×", c.target)
	}
	if c.ratio < c.target {
		target += ", missed"
	}
	return fmt.Sprintf("| %s | %.1f | %.1f | %.2f× | %s |", c.name, c.other, c.weir, c.ratio, target)
}
