/* Everything that the kernel and the Go side both read. bpf2go exports these types.
 *
 * The layouts under "State" outlive the program that wrote them: a change there needs a new
 * FORMAT_VERSION and a migration.
 */
#pragma once

#include <linux/types.h>

enum constants {
	FORMAT_VERSION = 1,
	MAX_RULES = 256,
	RULE_SET_WORDS = MAX_RULES / 64,
	FRONT_WAYS = 4,
	REGULAR_WAYS = 8,
	GENERATIONS = 8,
	FRACTION_BITS = 16,
	/* A bucket's word is a time in nanoseconds, shifted left to make room for its flags. */
	WORD_SHIFT = 5,
	WORD_HEAVY = 1,
	/* The word of a heavy bucket counts as this much later when one must give way: 1.07 s. */
	GRACE_SHIFT = 30 + WORD_SHIFT,
	/* A moment is a time in units of 134 ms, which fits 32 bits for as long as a word lasts. */
	MOMENT_SHIFT = 27 + WORD_SHIFT,
	FLOOD_HOLD_MOMENTS = 448, /* a minute */
	BAN_FILTER_BITS = 24,
	BAN_FILTER_MULTIPLIER = 0x61c88647,
	BAN_LENGTHS = 136,
	PACE_BATCH = 256, /* writes that a CPU makes before it accounts for them */
	CLASS_ALLOWED = 1 << 30,
	CLASS_DENIED = 1 << 29,
	DEEP_STACK = 1024,
	RECORD_BYTES = 488,
	CAPTURE_BYTES = 1536,
};

/* Rules of weir's own. They come first in both the rule table and the counter slots. */
enum internal_rule {
	RULE_ALLOW,
	RULE_DENY,
	RULE_BAN,
	RULE_UNMATCHED,
	RULE_UNREADABLE,
	RULE_ARP,
	RULE_NEIGHBOUR_DISCOVERY,
	RULE_MULTICAST,
	RULE_DHCP,
	RULE_LACP,
	RULE_LLDP,
	RULE_LINK_CONTROL,
	RULE_VRRP,
	RULE_BFD,
	RULE_TOO_BIG,
	INTERNAL_RULES,
	FIRST_RULE = 32,
	RULE_TABLE = FIRST_RULE + MAX_RULES,
	/* A new policy never needs a slot that the running one counts in. */
	RULE_SLOTS = FIRST_RULE + 2 * MAX_RULES,
};

enum family {
	FAMILY_IPV4,
	FAMILY_IPV6,
	FAMILY_LINK_LOCAL, /* IPv6 neighbours, who share one /64 */
	FAMILY_MAC,
	FAMILIES,
};

/* A rule's buckets. Each level has one for packets, followed by one for bytes. */
enum meter_kind {
	METER_SOURCE_PACKETS,
	METER_SOURCE_BYTES,
	METER_SUBNET_PACKETS,
	METER_SUBNET_BYTES,
	METER_TOTAL_PACKETS,
	METER_TOTAL_BYTES,
	METER_ESTABLISHED_PACKETS,
	METER_ESTABLISHED_BYTES,
	/* What newcomers keep of the subnet's and the total's rate when regulars want it all. */
	METER_SUBNET_SHARE,
	METER_TOTAL_SHARE,
	METERS,
};

enum reason {
	REASON_WITHIN_LIMIT,
	REASON_ALLOWED,
	REASON_UNMATCHED,
	REASON_REPLY,
	REASON_ESTABLISHED,
	REASON_DENIED,
	REASON_BANNED,
	REASON_AUTO_BANNED,
	/* In the order of the meters that refuse. */
	REASON_SOURCE_RATE,
	REASON_SOURCE_BANDWIDTH,
	REASON_SUBNET_RATE,
	REASON_SUBNET_BANDWIDTH,
	REASON_TOTAL_RATE,
	REASON_TOTAL_BANDWIDTH,
	REASONS,
	/* An outcome is a reason, plus OBSERVED if the packet was delivered in spite of it. */
	OBSERVED = REASONS - REASON_DENIED,
	OUTCOMES = REASONS + OBSERVED,
};

/* How deep a packet may draw on a subnet's or the total's bucket, least first. */
enum standing {
	STANDING_CALM, /* up to here nobody is asked who they are */
	STANDING_STRANGER,
	STANDING_RETURNING,
	STANDING_CROWDED, /* only regulars push a bucket past this */
	STANDING_REGULAR,
	STANDING_SHARE, /* the whole burst */
	STANDINGS,
};

/* Writes to the tables of strangers, which are paced so that entries last long enough to matter. */
enum pace {
	PACE_NEWCOMERS,
	PACE_REGULARS,
	PACES,
};

enum connection {
	CONNECTION_NONE,
	CONNECTION_OPEN,
	CONNECTION_REPLY,
};

/* What a policy uses. The verifier removes the code for the rest. */
enum feature {
	USES_MATCH = 1 << 0, /* without it, the first rule takes every packet */
	USES_PORT = 1 << 1,
	USES_SOURCE_PORT = 1 << 2,
	USES_LENGTH = 1 << 3,
	USES_SOURCE_LIST = 1 << 4,
	USES_FROM = 1 << 5,
	USES_TO = 1 << 6,
	USES_BYTES = 1 << 7,
	USES_SUBNET = 1 << 8,
	USES_TOTAL = 1 << 9,
	USES_AUTO_BAN = 1 << 10,
	USES_PRECISE_CLOCK = 1 << 11,
	USES_FRACTIONS = 1 << 12,
	USES_FLEET = 1 << 13,
	USES_CONNTRACK = 1 << 14,
	USES_MANY_RULES = 1 << 15, /* more than 64 */
};

/* The quick copy of the path is compiled for three kinds of policy, by what they may use. */
enum tier {
	ONE_RULE = USES_CONNTRACK | USES_FRACTIONS | USES_FLEET,
	COMMON = ONE_RULE | USES_MATCH | USES_PORT | USES_SOURCE_LIST | USES_FROM | USES_TOTAL,
	ANYTHING = 0xffff,
};

/* Network byte order. An IPv4 or MAC address fills the first bytes, and the rest are zero. */
struct address {
	__u64 word[2];
};

/* Policy: fixed for the life of one program. Durations are in the units of a word. */

struct meter {
	__u64 cost; /* of one packet or byte */
	__u64 seed;
	__u64 light;	  /* the most that a bucket may owe without entering the hash map */
	__u64 impossible; /* a debt this large was written under a long-gone rate */
	__u32 fraction;	  /* of a nanosecond, to add to cost */
	__u32 id;
	__u8 generation;
	__u8 precise;
	__u8 per_byte;
	__u8 fleet;
	__u32 batch; /* packets of a total that one CPU may hold in advance */
	__u64 depth[STANDINGS];
	struct address mask[FAMILIES];
};

struct rule {
	__u32 slot;
	__u32 id;
	__u16 meters;  /* one bit for each bucket that it has */
	__u8 observed; /* OBSERVED or 0 */
	__u8 precise;  /* some meter needs the precise clock */
	__u8 pad[4];
	__u64 seed;
	__u64 ban_after;
	__u64 ban_for;
	__u64 ban_pause; /* a longer pause between refusals ends a streak */
	struct meter meter[METERS];
};

/* How a debt changed with the rate: debt = (min(debt, cap) >> down) * multiplier >> right. */
struct change {
	__u64 at; /* set by the first packet that needs it, or just after the swap */
	__u64 cap;
	__u64 multiplier;
	__u32 down;
	__u32 right;
};

struct history {
	struct change to[GENERATIONS];
};

struct rule_set {
	__u64 word[RULE_SET_WORDS];
};

/* Where each field's rule sets begin. Each has one set for each of its values, then one for a value
 * that cannot be read and one for a packet that has none. The sets of lists follow the last in use.
 */
enum sets {
	EVERY_RULE,
	PROTOCOL_SETS, /* by protocol | PACKET_SYN << 8 | PACKET_FRAGMENT << 8 */
	UNKNOWN_PROTOCOL = 1 << 10,
	NO_PROTOCOL,
	UNKNOWN_VALUE = 1 << 16,
	NO_VALUE,
	PORT_SETS = PROTOCOL_SETS + NO_PROTOCOL + 1,
	SOURCE_PORT_SETS = PORT_SETS + NO_VALUE + 1,
	LENGTH_SETS = SOURCE_PORT_SETS + NO_VALUE + 1,
};

/* A boundary starts a run of addresses with one class: a rule set, CLASS_ALLOWED, CLASS_DENIED. */
struct boundary4 {
	__u32 start;
	__u32 class;
};

struct boundary6 {
	__u64 start_high;
	__u64 start_low;
	__u64 class;
};

/* The boundaries that one slot of the index covers. */
struct span {
	__u32 first;
	__u32 count;
};

/* Where one family's part of the source or destination list lies in the list maps. */
struct list {
	__u64 index_origin;
	__u64 filter_seed;
	__u64 filter_multiplier;
	__u32 index_base;
	__u32 index_last;
	__u32 index_shift;
	__u32 filter_base;
	__u32 filter_prefix_shift;
	__u32 filter_shift;
	__u32 default_class;
	__u32 pad;
};

struct policy_settings {
	__u32 features;
	__u32 front_shift;
	__u32 regulars_shift;
	__u32 newcomers_shift;
	__u64 multiplier[3]; /* secret and odd */
	__u64 empty[4]; /* zeros, for new entries of hash maps; the stack has no room for them */
	__u64 pace_cost[PACES]; /* of one batch */
	__u16 ephemeral_first;
	__u16 ephemeral_last;
	/* The position of a lone bit in a rule set, by its word and its de Bruijn hash. */
	__u8 lowest_bit[RULE_SET_WORDS][64];
	__u32 tier; /* the least that has the features */
	struct list source_list[2];
	struct list destination_list[2];
};

/* What differs between the hooks of one limiter. */
struct hook {
	__u8 raw_ip;
	__u8 frags;
	__u8 deep_stack; /* the kernel allows a chain of calls DEEP_STACK bytes */
};

/* State: carried from one program to the next. */

struct front_line {
	__u64 word[FRONT_WAYS];
	__u32 tag[FRONT_WAYS];
	__u16 carry[FRONT_WAYS];
	__u32 spilled_until; /* up to this moment, a bucket of this line may be in the hash map
				alone */
	__u32 ghost;	     /* the tag of a light bucket that lost its entry while it still owed */
};

struct bucket_key {
	struct address address;
	__u32 id; /* of the meter, or of the rule */
	__u32 family;
};

/* In moments. */
struct flood {
	__u32 calm_at; /* when the bucket was last full outside a flood */
	__u32 refused_at;
	__u32 previous_end;
	__u32 pad;
};

struct bucket {
	__u64 word;
	struct flood flood; /* subnets only */
};

struct rule_state {
	__u64 total[2];
	__u16 carry[2];
	__u32 pad[11];
	/* The second cache line is seldom written. */
	struct flood flood;
	__u32 subnet_flood_since;
	__u32 subnet_refused_at;
	__u64 banned_until; /* when the last automatic ban ends */
	__u64 pad2[4];
};

struct regular_line {
	__u32 mark[REGULAR_WAYS]; /* a tag above an enum acquaintance */
	__u32 seen[REGULAR_WAYS];
};

struct offender {
	__u64 streak_since;
	__u64 refused_at;
	__u64 banned_until;
};

struct ban_key {
	struct address address;
	__u32 family;
	__u32 length;
};

struct ban {
	__u64 until; /* on the kernel's clock, as a word */
	__s64 since_unix_nano;
	__s64 until_unix_nano;
	__u64 reason; /* a hash of its text */
};

struct ban_reason {
	__u8 length;
	__u8 text[255];
};

struct count {
	__u64 packets;
	__u64 bytes;
};

struct tally {
	struct count outcome[OUTCOMES];
	__u64 new_sources;
	__u64 forgotten;
	__u64 promoted;
	__u64 spilled;
	__u64 errors;
	__u64 auto_bans;
	/* The rest is working state, not counters. */
	__u64 credit;
	__u64 paced[PACES];
	__u64 asked; /* when a port that is not ephemeral last had a lookup, plus that port */
};

/* What commands change while the program runs. A lease is a word, and lapses by itself. */
struct control {
	__u64 clock;	    /* see clock.h */
	__u64 listen_until; /* the later of the next two */
	__u64 watch_until;
	__u64 capture_until;
	__u64 fleet_until;
	__u32 bans;
	__u32 watch_shift; /* one packet in 1 << watch_shift is counted */
	__u32 ban_length_count[2];
	__u8 ban_length[2][BAN_LENGTHS]; /* prefix lengths in use, plus one; 0 is a hole */
	struct address capture_address;
	struct address capture_mask;
	__u32 capture_families; /* one bit each */
	__u32 capture_slot;	/* RULE_SLOTS for any */
	__u32 capture_passed;
	__u32 capture_bytes;
	__u64 capture_cost;	/* of one packet, on one CPU */
	__u64 ban_revision;	/* for Go alone: grows with each change of the bans */
	__u64 ban_mark;		/* for Go alone: see Limiter.BanMark */
	__u64 pace[PACES];	/* words, like a bucket's */
	__u32 reply_port[1024]; /* a port above the time when a reply last came to it */
};

struct talker_key {
	struct address address;
	__u32 slot;
	__u16 family;
	__u16 subnet;
};

struct talker {
	__u64 since;
	struct count offered;
	struct count refused;
};

struct capture_cpu {
	__u64 word;
	__u64 lost;
};

struct captured {
	__u64 time; /* nanoseconds */
	__u32 length;
	__u32 kept;
	__u32 ifindex;
	__u16 slot;
	__u8 outcome;
	__u8 raw_ip;
	__u8 data[CAPTURE_BYTES];
};

/* Requests to the programs that are run rather than attached. */

struct record {
	__u64 time; /* nanoseconds */
	__u32 length;
	__u16 kept;
	__u8 connection;
	__u8 raw_ip;
	__u32 rule; /* this and outcome are the answer */
	__u32 outcome;
	__u8 data[RECORD_BYTES];
};

struct query {
	struct address address;
	/* To withhold tokens, the bucket of meter is made to owe least_owed, and then charged
	 * debit. */
	__u64 least_owed;
	__u64 debit;
	__u16 withhold;
	__u16 meter;
	__u32 family;
	__u32 rule;
	__u32 standing; /* from here on, the answer */
	__u64 banned_for;
	__u64 owed[METERS];
	__u64 excess[METERS]; /* how long until the bucket admits a small packet of this standing */
};

struct batch {
	__u64 time; /* nanoseconds; 0 for the kernel's clock */
	__u32 count;
	__u32 pad;
};
