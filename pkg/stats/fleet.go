package stats

import "time"

// Fleet is one host's standing in its fleet.
type Fleet struct {
	// Serving is whether weir serve --fleet runs here. Without it only Rules is set.
	Serving bool   `json:"serving"`
	Name    string `json:"name,omitempty"`
	Store   string `json:"store,omitempty"` // its URL, without a password
	// Synced is whether the store answers. While it does not, every rule is on its local limit.
	Synced  bool `json:"synced"`
	Members int  `json:"members"` // hosts that the store has heard from lately, this one included
	// SyncAge is the time since the store last answered, or since the start if it never has.
	SyncAge     time.Duration `json:"sync_age_ns"`
	Syncs       uint64        `json:"syncs"`
	Errors      uint64        `json:"errors"`
	LastError   string        `json:"last_error,omitempty"`
	BadEntries  uint64        `json:"bad_entries"`   // found in the store and skipped
	Heavy       int           `json:"heavy_sources"` // in the last exchange
	Limited     int           `json:"limited_sources"`
	Bans        int           `json:"bans"`
	RefusedBans int           `json:"refused_bans"` // of those, the ones that would lock this host out
	Rules       []FleetRule   `json:"rules"`
}

// FleetRule is a rule with scope: fleet.
type FleetRule struct {
	Name       string `json:"name"`
	LocalLimit bool   `json:"local_limit"` // it holds each source on this host alone, for now
}
