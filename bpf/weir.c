/* weir's entry points. The stages that they share are in path.h. */

#include "batch.h"

#include <linux/pkt_cls.h>

DEFINE_JUDGE(judge_xdp, struct xdp_md, SITE_XDP)
DEFINE_JUDGE(judge_tc, struct __sk_buff, SITE_TC)

INLINE int xdp_action(struct xdp_md *ctx, __u64 handover)
{
	return is_drop(judge_xdp(ctx, 0, handover)) ? XDP_DROP : XDP_PASS;
}

SEC("xdp")
int weir_xdp(struct xdp_md *ctx)
{
	return xdp_action(ctx, judge_xdp_begin(ctx, 0));
}

/* Where the kernel allows a deep stack, the loader takes one of these three, which save a call. */
SEC("xdp")
int weir_xdp_one_rule(struct xdp_md *ctx)
{
	return xdp_action(ctx, begin_family(&(struct context){ctx, SITE_XDP}, ONE_RULE));
}

SEC("xdp")
int weir_xdp_common(struct xdp_md *ctx)
{
	return xdp_action(ctx, begin_family(&(struct context){ctx, SITE_XDP}, COMMON));
}

SEC("xdp")
int weir_xdp_anything(struct xdp_md *ctx)
{
	return xdp_action(ctx, begin_family(&(struct context){ctx, SITE_XDP}, ANYTHING));
}

SEC("tc")
int weir_tc(struct __sk_buff *ctx)
{
	/* "Unspecified" lets the interface's other filters run. */
	return is_drop(judge_tc(ctx, 0, judge_tc_begin(ctx, 0))) ? TC_ACT_SHOT : TC_ACT_UNSPEC;
}

SEC("xdp")
int weir_simulate(struct xdp_md *ctx)
{
	bpf_loop(batch.count, simulate_record, &ctx, 0);
	return XDP_PASS;
}

SEC("xdp")
int weir_query(struct xdp_md *ctx)
{
	bpf_loop(batch.count, next_query, NULL, 0);
	return XDP_PASS;
}

/* Keeps the types that no map mentions in the object's BTF, for bpf2go. */
const struct {
	enum constants constants;
	enum internal_rule internal_rule;
	enum family family;
	enum meter_kind meter_kind;
	enum reason reason;
	enum standing standing;
	enum connection connection;
	enum feature feature;
	enum pace pace;
	enum sets sets;
	enum tier tier;
	struct captured captured;
} *exported SEC(".rodata.types");

char program_license[] SEC("license") = "Dual MIT/GPL";
