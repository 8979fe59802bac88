/* The program's maps and constants. The loader sizes every map whose max_entries is 1 here. */
#pragma once

#include <linux/bpf.h>
#include <stdbool.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#include "shared.h"

#define INLINE static __always_inline
/* A global function is verified once, whoever calls it. Its pointer arguments may be null. */
#define GLOBAL __noinline

/* For loops that the compiler would enter in the middle, which Linux 6.1 rejects. */
#define PLAIN_LAYOUT __attribute__((minsize))

#define likely(x)	     __builtin_expect(!!(x), 1)
#define unlikely(x)	     __builtin_expect(!!(x), 0)
#define READ_ONCE(x)	     (*(volatile typeof(x) *)&(x))
#define WRITE_ONCE(x, value) (*(volatile typeof(x) *)&(x) = (value))

#define MAP(name, kind, key_type, value_type, entries, flags) \
	struct {                                              \
		__uint(type, BPF_MAP_TYPE_##kind);            \
		__type(key, key_type);                        \
		__type(value, value_type);                    \
		__uint(max_entries, entries);                 \
		__uint(map_flags, flags);                     \
	} name SEC(".maps")

/* Only a mappable array has its values aligned to cache lines. */
#define TABLE(name, value_type, entries) \
	MAP(name, ARRAY, __u32, value_type, entries, BPF_F_MMAPABLE)

/* Policy. */
const volatile struct policy_settings settings;
const volatile struct hook hook SEC(".rodata.hook");
const volatile struct rule rules[RULE_TABLE] SEC(".rodata.rules");
TABLE(histories, struct history, 1);
TABLE(rule_sets, struct rule_set, 1);

TABLE(list_filter, __u64, 1);
TABLE(list_index, struct span, 1);
TABLE(boundaries4, struct boundary4, 1);
TABLE(boundaries6, struct boundary6, 1);

/* State. */
struct control control SEC(".data.control");
TABLE(front, struct front_line, 1);
MAP(buckets, LRU_HASH, struct bucket_key, struct bucket, 1, 0);
TABLE(rule_states, struct rule_state, RULE_SLOTS);
TABLE(regulars, struct regular_line, 1);
TABLE(newcomers, __u64, 1);
MAP(offenders, LRU_HASH, struct bucket_key, struct offender, 1, 0);
MAP(bans, HASH, struct ban_key, struct ban, 1 << 20, BPF_F_NO_PREALLOC);
MAP(ban_reasons, HASH, __u64, struct ban_reason, 1 << 18, BPF_F_NO_PREALLOC); /* for Go alone */
TABLE(ban_filter, __u64, 1 << (BAN_FILTER_BITS - 6));
TABLE(fragments, __u64, 1 << 14);
TABLE(flows, __u64, 1 << 16);
MAP(tallies, PERCPU_ARRAY, __u32, struct tally, RULE_SLOTS, 0);
MAP(usage, HASH, struct bucket_key, __u64, 1, 0);
MAP(talkers, LRU_HASH, struct talker_key, struct talker, 1 << 14, 0);
TABLE(talker_tags, __u64, 1 << 16);
MAP(capture_cpus, PERCPU_ARRAY, __u32, struct capture_cpu, 1, 0);
TABLE(records, struct record, 1);

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 1 << 22);
} captures SEC(".maps");

typedef const struct rule rule_t;
typedef const struct meter meter_t;

INLINE void *entry(void *array, __u32 index)
{
	return bpf_map_lookup_elem(array, &index);
}

/* A bounds check that the verifier can follow: no use of the index moves ahead of it. */
INLINE bool below(__u64 *index, __u64 count)
{
	if (__builtin_constant_p(*index))
		return *index < count;
	barrier_var(*index);
	if (unlikely(*index >= count))
		return false;
	barrier_var(*index);
	return true;
}

INLINE rule_t *rule_at(__u64 index)
{
	if (!below(&index, RULE_TABLE))
		return NULL;
	rule_t *rule = (rule_t *)&rules[index];

	/* Or the compiler would take the rule for the zeros that it starts as. */
	asm("" : "+r"(rule));
	__builtin_assume(rule);
	return rule;
}

INLINE meter_t *meter_at(rule_t *rule, __u64 kind)
{
	return rule && below(&kind, METERS) ? &rule->meter[kind] : NULL;
}

INLINE bool has(rule_t *rule, enum meter_kind kind)
{
	return rule->meters & 1 << kind;
}
