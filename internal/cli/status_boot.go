package cli

import (
	"fmt"
	"slices"
	"time"

	"github.com/weir-xdp/weir/internal/banstore"
	"github.com/weir-xdp/weir/internal/config"
	"github.com/weir-xdp/weir/internal/render"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
	"github.com/weir-xdp/weir/pkg/stats"
)

// bootPlan is what the next boot would attach. Its policy may have millions of entries, so it is
// read while status measures, and status waits for it only so long.
type bootPlan struct {
	dir    config.Dir
	read   chan struct{}
	policy *policy.Policy
	err    error
}

const bootPlanPatience = 2 * time.Second

func startReadingBootPlan(dir config.Dir) *bootPlan {
	plan := &bootPlan{dir: dir, read: make(chan struct{})}
	go func() {
		defer close(plan.read)
		if plan.policy = policy.Builtin(); dir.HasPolicy() {
			plan.policy, _, plan.err = policy.Load(dir.PolicyPath(), policy.Options{})
		}
	}()
	return plan
}

func bootWhileDetached(dir config.Dir) []string {
	listed, err := dir.Interfaces()
	if err != nil {
		return []string{fmt.Sprintf("weir would not start: %v", err)}
	}
	return interfaceChanges(dir, nil, listed)
}

// changes lists what would differ from the running limiter after a reboot.
func (p *bootPlan) changes(running *loader.Limiter, report *statusReport) ([]string, error) {
	listed, err := p.dir.Interfaces()
	if err != nil {
		return []string{fmt.Sprintf("weir would not start: %v", err)}, nil
	}
	changes := interfaceChanges(p.dir, report.Interfaces, listed)
	if len(listed) == 0 {
		return changes, nil
	}
	change, err := p.policyChange(running)
	if change != "" {
		changes = append(changes, change)
	}
	if report.Observe {
		changes = append(changes, "--observe would end, and weir would drop; observe: true on each rule lasts")
	}
	local := report.Bans
	if report.Fleet != nil {
		local -= report.Fleet.Bans
	}
	if atBoot := banstore.DefaultDir(); local > 0 && atBoot != "" && !sameDirectory(atBoot, report.StateDir) {
		changes = append(changes, fmt.Sprintf("the bans would be those in %s, where the present ones are not kept", atBoot))
	}
	return changes, err
}

func interfaceChanges(dir config.Dir, attached []stats.Interface, listed []config.Interface) []string {
	var lost, gained, changes []string
	for _, hook := range attached {
		switch i := slices.IndexFunc(listed, func(l config.Interface) bool { return l.Name == hook.Name }); {
		case i < 0:
			lost = append(lost, hook.Name)
		case listed[i].Mode != loader.Auto && string(listed[i].Mode) != hook.Mode && len(hook.CoveredBy) == 0:
			changes = append(changes, fmt.Sprintf("%s would be in %s mode", policy.Printable(hook.Name), listed[i].Mode))
		}
	}
	for _, entry := range listed {
		if !slices.ContainsFunc(attached, func(hook stats.Interface) bool { return hook.Name == entry.Name }) {
			gained = append(gained, entry.Name)
		}
	}
	path := policy.Printable(dir.InterfacesPath())
	if len(lost) > 0 {
		changes = append(changes, fmt.Sprintf("%s would be unprotected: not listed in %s", nameList(lost), path))
	}
	if len(gained) > 0 {
		changes = append(changes, fmt.Sprintf("%s would be protected: listed in %s", nameList(gained), path))
	}
	return changes
}

func (p *bootPlan) policyChange(running *loader.Limiter) (string, error) {
	path := policy.Printable(p.dir.PolicyPath())
	select {
	case <-p.read:
	case <-time.After(bootPlanPatience):
		return fmt.Sprintf("unknown: %s and its lists take over %s to read, so they were not compared", path, render.Duration(bootPlanPatience)), nil
	}
	if p.err != nil {
		return fmt.Sprintf("weir would not start, because %s does not load; run: weir check", path), nil //nolint:nilerr // This is the finding.
	}
	same, err := runsPolicy(running, p.policy)
	switch {
	case same || err != nil:
		return "", err
	case !p.dir.HasPolicy():
		return fmt.Sprintf("the built-in policy would run; to keep this one: weir show > %s", path), nil
	}
	return fmt.Sprintf("the policy in %s would run, and it or its lists differ from the running ones", path), nil
}
