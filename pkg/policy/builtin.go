package policy

// MaxRules is the most rules that a policy may hold.
const MaxRules = 256

// BuiltinText is the policy file that [Builtin] stands for.
const BuiltinText = `rules:
  - {name: tcp-syn, match: {protocol: tcp, syn: true}, per_source: {rate: 1000/s, burst: 2000}, total: {rate: 100k/s}}
  - {name: tcp, match: {protocol: tcp}, per_source: {rate: 5000/s, burst: 10k}, total: {rate: 500k/s}, established: {rate: 10M/s}}
  - {name: icmp, match: {protocol: icmp}, per_source: {rate: 100/s, burst: 200}, total: {rate: 20k/s}}
  - {name: other, per_source: {rate: 100k/s}, total: {rate: 2M/s}}    # room for a gigabit tunnel from one address
`

// Builtin returns a new copy of the policy that applies when the operator gives none.
func Builtin() *Policy {
	policy, _, err := Parse("built-in policy", []byte(BuiltinText), Options{})
	if err != nil {
		panic(err) // The text is a constant, and a test loads it.
	}
	return policy
}
