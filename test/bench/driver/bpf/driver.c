/* The benchmark's driver, and the two programs that weir is timed beside. */

#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/ip.h>
#include <linux/ipv6.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

enum constants {
	SPREAD = 0x9e3779b1, /* scatters the sources */
	MAX_TEMPLATES = 64,
	TEMPLATE_WORDS = 10,
	SECOND = 1000000000
};

struct template
{
	__u64 word[TEMPLATE_WORDS];
};

struct traffic {
	__u32 sources;	 /* 0 for a new one on every packet */
	__u32 templates; /* a power of two to mix that many frames, or 0 to keep the one given */
	__u64 rate;	 /* and burst, of the baseline */
	struct template template[MAX_TEMPLATES];
};

const volatile struct traffic workload;

struct {
	__uint(type, BPF_MAP_TYPE_PROG_ARRAY);
	__type(key, __u32);
	__type(value, __u32);
	__uint(max_entries, 1);
} target SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__type(key, __u32);
	__type(value, __u32);
	__uint(max_entries, 1);
} sequence SEC(".maps");

/* Gives the packet its next source, and hands it to the program under test. */
SEC("xdp")
int drive(struct xdp_md *ctx)
{
	__u8 *data = (void *)(long)ctx->data, *end = (void *)(long)ctx->data_end;
	__u32 zero = 0, *next = bpf_map_lookup_elem(&sequence, &zero);

	if (!next || data + 64 > end)
		return XDP_ABORTED;
	__u64 random = (*next += 1) * 0x9e3779b97f4a7c15ULL;

	random = (random ^ random >> 29) * 0xbf58476d1ce4e5b9ULL;
	__u32 index = workload.sources ? (random >> 32) * workload.sources >> 32 :
					 *next + (bpf_get_smp_processor_id() << 30);
	__u32 source = bpf_htonl((index + 1) * SPREAD);

	if (workload.templates) {
		__u64 which = index & (workload.templates - 1) & (MAX_TEMPLATES - 1);

		if (data + sizeof(struct template) > end)
			return XDP_ABORTED;
		for (int i = 0; i < TEMPLATE_WORDS; i++)
			((__u64 *)data)[i] = workload.template[which].word[i];
	}
	if (((struct ethhdr *)data)->h_proto == bpf_htons(ETH_P_IP))
		((struct iphdr *)(data + ETH_HLEN))->saddr = source;
	else
		*(__u32 *)((__u8 *)&((struct ipv6hdr *)(data + ETH_HLEN))->saddr + 4) = source;
	bpf_tail_call(ctx, &target, 0);
	return XDP_ABORTED;
}

SEC("xdp")
int empty(struct xdp_md *ctx)
{
	return XDP_DROP;
}

struct credit {
	__u64 nanotokens;
	__u64 updated;
};

struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__type(key, __u64);
	__type(value, struct credit);
	__uint(max_entries, 262144);
} credits SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__type(key, __u32);
	__type(value, __u64);
	__uint(max_entries, 1);
} drops SEC(".maps");

/* The textbook limiter: an LRU hash by source, the precise clock, a write on every packet and one
 * counter. It has the smallest key that serves both families, and takes no lock.
 */
SEC("xdp")
int baseline(struct xdp_md *ctx)
{
	struct ethhdr *eth = (void *)(long)ctx->data;
	void *end = (void *)(long)ctx->data_end;
	struct iphdr *ip = (void *)(eth + 1);
	struct ipv6hdr *ip6 = (void *)(eth + 1);
	__u64 key, full = workload.rate * SECOND;
	__u32 zero = 0;

	if ((void *)(ip + 1) > end)
		return XDP_PASS;
	if (eth->h_proto == bpf_htons(ETH_P_IP))
		key = ip->saddr;
	else if (eth->h_proto == bpf_htons(ETH_P_IPV6) && (void *)(ip6 + 1) <= end)
		key = *(__u64 *)&ip6->saddr;
	else
		return XDP_PASS;

	__u64 now = bpf_ktime_get_ns();
	struct credit *credit = bpf_map_lookup_elem(&credits, &key);

	if (!credit) {
		struct credit first = {full - SECOND, now};

		bpf_map_update_elem(&credits, &key, &first, BPF_ANY);
		return XDP_PASS;
	}
	__s64 elapsed = now - credit->updated;
	__u64 have = credit->nanotokens;

	if (elapsed > 0)
		have += (elapsed < SECOND ? elapsed : SECOND) * workload.rate;
	if (have > full)
		have = full;
	credit->updated = now;
	if (have >= SECOND) {
		credit->nanotokens = have - SECOND;
		return XDP_PASS;
	}
	credit->nanotokens = have;

	__u64 *dropped = bpf_map_lookup_elem(&drops, &zero);

	if (dropped)
		*dropped += 1;
	return XDP_DROP;
}

/* Keeps the enum in the BTF, for bpf2go. */
const enum constants *exported;

char program_license[] SEC("license") = "Dual MIT/GPL";
