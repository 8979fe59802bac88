/* weir's entry points. The stages that they share are in path.h. */

#include "batch.h"

#include <linux/pkt_cls.h>

SEC("xdp")
int weir_xdp(struct xdp_md *ctx)
{
	struct packet packet = {.segments = 1};

	packet.bytes = hook.frags ? bpf_xdp_get_buff_len(ctx) : ctx->data_end - ctx->data;
	parse(ctx, SITE_XDP, &packet, ctx->data, ctx->data_end, hook.raw_ip);
	return drops(ctx, SITE_XDP, &packet) ? XDP_DROP : XDP_PASS;
}

SEC("tc")
int weir_tc(struct __sk_buff *ctx)
{
	struct packet packet = {.bytes = ctx->len, .segments = 1};

	parse(ctx, SITE_TC, &packet, ctx->data, ctx->data_end, hook.raw_ip);
	if (ctx->gso_size) {
		/* A sender on this machine, such as a virtual one, may leave gso_segs for later. */
		packet.segments = ctx->gso_segs ?: (ctx->len + ctx->gso_size - 1) / ctx->gso_size;
		packet.ip_length = ctx->len / packet.segments;
	}
	/* "Unspecified" lets the interface's other filters run. */
	return drops(ctx, SITE_TC, &packet) ? TC_ACT_SHOT : TC_ACT_UNSPEC;
}

SEC("xdp")
int weir_simulate(struct xdp_md *ctx)
{
	bpf_loop(batch.count, next_record, &ctx, 0);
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
	struct captured captured;
} *exported SEC(".rodata.types");

char program_license[] SEC("license") = "Dual MIT/GPL";
