package policy

import (
	"os"
	"path/filepath"
	"slices"
	"strings"

	"go.yaml.in/yaml/v4"
)

const maxListFiles = 1024

// list reads allow, deny, from or to. All inline entries make one source, in the place of the first.
func (p *parser) list(node *yaml.Node, what string) List {
	var list List
	var inline SetBuilder
	inlineAt := -1
	for _, item := range items(node) {
		if item.Kind == yaml.MappingNode {
			list = append(list, p.fileSource(item, what))
			continue
		}
		entry, ok := scalar(&p.document, item, "an entry of "+what, parseInlineEntry)
		if !ok {
			continue
		}
		if p.room--; p.room == -1 {
			p.fail(item, "%v", errTooManyEntries)
		}
		if address, _, _ := strings.Cut(item.Value, "/"); address != item.Value && !strings.Contains(address, "-") {
			if addr, _ := parseAddr(address); addr.Unmap() != entry.First && len(p.warnings) < maxProblems {
				p.warn(item, "%s stands for all of %s; write that, or leave out the length for one address", quote(item.Value), entry)
			}
		}
		if inlineAt < 0 {
			inlineAt, list = len(list), append(list, Source{})
		}
		list[inlineAt].Entries++
		inline.Add(entry)
	}
	if inlineAt >= 0 {
		list[inlineAt].Set = inline.Set()
	}
	return list
}

func parseInlineEntry(_, text string) (Range, error) {
	entry, err := ParseEntry(text)
	if err != nil && slices.Contains([]string{".txt", ".json", ".csv", ".list", ".netset", ".ipset"}, filepath.Ext(text)) {
		return failure[Range]("entry", text)("is not an address; name a file as {file: " + quote(text) + "}")
	}
	return entry, err
}

func (p *parser) fileSource(node *yaml.Node, what string) Source {
	if len(node.Content) == 2 && isAddressShaped(node.Content[0].Value+":") {
		p.fail(node, "YAML reads an address that ends in a colon as a key; put it in quotes")
		return Source{}
	}
	before := p.failures
	f := p.fields(node, "an entry of "+what, "{file: list.txt}", "file", "where", "keep_private")
	source := Source{Where: p.where(f["where"]), KeepPrivate: isTrue(p.flag(f, "keep_private"))}
	if f["file"] == nil {
		if p.failures == before {
			p.fail(node, "this entry names no file; add file: list.txt")
		}
		return source
	}
	path, _ := p.text(f["file"], "file")
	if p.files++; p.files == maxListFiles+1 {
		p.fail(node, "the policy names more than %d files; join some", maxListFiles)
	}
	if p.failures > before || p.files > maxListFiles || p.room < 0 {
		return source
	}
	if !filepath.IsAbs(path) {
		path = filepath.Join(p.Dir, path)
	}
	if err := p.readSource(&source, path, what == "deny" && !source.KeepPrivate, f["file"]); err != nil {
		p.fail(f["file"], "cannot read the list %s: %v; check the path, which is relative to the policy file", Printable(path), cause(err))
	}
	return source
}

// readSource fills source from the file at path. It returns an error only if the file cannot be opened.
func (p *parser) readSource(source *Source, path string, skipPrivate bool, node *yaml.Node) (err error) {
	if source.File, err = filepath.Abs(path); err != nil {
		return err
	}
	file, err := os.Open(source.File)
	if err != nil {
		return err
	}
	defer file.Close()

	var builder SetBuilder
	if info, err := file.Stat(); err == nil {
		// Growing costs a fifth of the time of a long list. A line of IPv4 takes about 14 bytes.
		builder.v4 = make([]Range4, 0, min(info.Size()/14, int64(p.room)))
	}
	var examples []string
	list := listReader{name: path, ListOptions: ListOptions{Where: source.Where, Force: p.Force}, room: p.room}
	list.add = func(entry Range) {
		builder.Add(entry)
		if !skipPrivate {
			return
		}
		if _, private := privateRanges.firstOverlap(entry); private {
			if source.Skipped++; source.Skipped <= 3 {
				examples = append(examples, entry.String())
			}
		}
	}
	list.read(file)
	p.room -= list.entries
	for _, problem := range list.problems {
		p.report(problem)
	}
	if len(list.problems) > 0 {
		return nil
	}
	source.Entries, source.Set = list.entries, builder.Set()
	if source.Skipped > 0 {
		source.Set = source.Set.Subtract(privateRanges)
		if source.Skipped > len(examples) {
			examples = append(examples, "more")
		}
		p.warn(node, "skipped the private or reserved addresses in %s of %s (%s); add keep_private: true to deny them too",
			counted(uint64(source.Skipped), "entry", "entries"), Printable(path), joinWords(examples, "and"))
	}
	return nil
}

func (p *parser) where(node *yaml.Node) map[string]string {
	if node == nil {
		return nil
	}
	if node.Kind != yaml.MappingNode || len(node.Content) == 0 {
		p.fail(node, "where needs fields and values; write it like {service: CLOUDFRONT}")
		return nil
	}
	where := map[string]string{}
	for pair := range slices.Chunk(node.Content, 2) {
		key, _ := p.text(resolved(pair[0]), "a field of where")
		if _, seen := where[key]; seen {
			p.fail(pair[0], "%s is given twice in where; name the file once for each value", quote(key))
		}
		where[key], _ = p.text(resolved(pair[1]), "the field "+quote(key))
	}
	return where
}
