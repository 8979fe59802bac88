/* When a shared bucket was last calm, and whether it is under a flood. */
#pragma once

#include "packet.h"

INLINE bool in_flood(const struct flood *flood, __u32 now)
{
	__u32 refused_at = flood->refused_at;

	return refused_at && now < refused_at + FLOOD_HOLD_MOMENTS;
}

/* Both notes write once a moment at most, so the line stays shared between CPUs. */
INLINE void note_refusal(struct flood *flood, __u32 now)
{
	if (unlikely(flood->refused_at < now))
		flood->refused_at = now;
}

INLINE void note_calm(struct flood *flood, __u32 now)
{
	if (likely(flood->calm_at >= now) || in_flood(flood, now))
		return;
	if (flood->refused_at) {
		flood->previous_end = flood->refused_at + FLOOD_HOLD_MOMENTS;
		flood->refused_at = 0;
	}
	flood->calm_at = now;
}

/* Whether a moment is known to lie outside every flood. One since the bucket was last full is not:
 * a flood may have begun and not yet drained it.
 */
INLINE bool was_calm(const struct flood *flood, __u32 then)
{
	return then >= flood->previous_end && then <= flood->calm_at;
}
