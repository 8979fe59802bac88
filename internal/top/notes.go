package top

import (
	"net/netip"
	"path/filepath"
	"slices"
	"time"

	"github.com/weir-xdp/weir/internal/render"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
)

// The rules under which the data path counts what lists and bans decide.
const (
	allowRule = "weir:allow"
	denyRule  = "weir:deny"
	banRule   = "weir:ban"
)

// searchedBans is the most bans that are read whole for each frame.
const searchedBans = 1024

// annotate gives the rows of listed and banned addresses their state, and the entry that applies.
func annotate(limiter *loader.Limiter, frame *Frame) error {
	var listed, banned []*Row
	for _, rows := range [][]Row{frame.Sources, frame.Subnets} {
		for i := range rows {
			switch row := &rows[i]; row.Rule {
			case allowRule:
				row.State, listed = Allowed, append(listed, row)
			case denyRule:
				row.State, listed = Denied, append(listed, row)
			case banRule:
				row.State, banned = Banned, append(banned, row)
			}
		}
	}
	if err := noteBans(limiter, frame, banned); err != nil || len(listed) == 0 {
		return err
	}
	return limiter.WithLists(func(p *policy.Policy) error {
		for _, row := range listed {
			list := p.Deny
			if row.State == Allowed {
				list = p.Allow
			}
			row.Note, row.Brief = entryWithin(list, row.Address.Prefix)
		}
		return nil
	})
}

// entryWithin describes a list's entry for a row, which may cover only part of the row's prefix.
func entryWithin(list policy.List, prefix netip.Prefix) (note, brief string) {
	for _, source := range list {
		if !source.Set.Overlaps(prefix) {
			continue
		}
		// Halving the prefix finds a listed address without reading the whole list.
		for !prefix.IsSingleIP() {
			if lower := netip.PrefixFrom(prefix.Addr(), prefix.Bits()+1); source.Set.Overlaps(lower) {
				prefix = lower
			} else {
				prefix = netip.PrefixFrom(policy.RangeOf(lower).Last.Next(), lower.Bits())
			}
		}
		entry, _ := source.Set.Find(prefix.Addr())
		if source.File == "" {
			return entry.String() + " in the policy", ""
		}
		return entry.String() + " in " + source.File, filepath.Base(source.File)
	}
	return "", ""
}

func noteBans(limiter *loader.Limiter, frame *Frame, rows []*Row) (err error) {
	var bans []loader.Ban
	if len(rows) > 0 && frame.Bans <= searchedBans {
		if bans, err = limiter.Bans(); err != nil {
			return err
		}
	}
	for _, row := range rows {
		prefix := row.Address.Prefix
		if frame.Bans > searchedBans {
			if bans, err = limiter.BansOf(prefix.Addr()); err != nil {
				return err
			}
		}
		if i := slices.IndexFunc(bans, func(ban loader.Ban) bool { return ban.Prefix.Overlaps(prefix) }); i >= 0 {
			row.Note, row.Brief = describeBan(bans[i], frame.Time), bans[i].Reason
		}
	}
	return nil
}

func describeBan(ban loader.Ban, now time.Time) string {
	text := "permanent"
	if !ban.Until.IsZero() {
		text = render.Duration(ban.Until.Sub(now)) + " left"
	}
	if ban.Reason != "" {
		text += ": " + ban.Reason
	}
	return text
}
