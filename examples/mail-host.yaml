# A mail host: SMTP from the world, and submission and mailboxes for its users.
# Try it first with: weir attach eth0 -f mail-host.yaml --observe

deny:
  # - file: drop.txt              # a published block list; run weir apply after each download

rules:
  # Large providers deliver from whole subnets. A sender that is dropped tries again, so no mail is lost.
  - name: smtp-connections
    match: {protocol: tcp, syn: true, port: 25}
    per_source: {rate: 10/s, burst: 50}
    per_subnet: {rate: 100/s, burst: 200}
    total: {rate: 2000/s}

  # A mail client opens several connections at once and then keeps them, while a password guesser
  # opens new ones all day. An office behind one address needs a rule with "from" above this one.
  - name: user-connections
    match: {protocol: tcp, syn: true, port: [110, 143, 465, 587, 993, 995, 4190]}
    per_source: {rate: 60/min, burst: 100}
    total: {rate: 1000/s}
    # ban: {after: 30s, for: 10m} # opt-in: a forger can get a user banned from this rule

  - name: other-connections
    match: {protocol: tcp, syn: true}
    per_source: {rate: 20/s, burst: 100}
    total: {rate: 2000/s}

  - name: tcp
    match: {protocol: tcp}
    per_source: {rate: 2000/s}
    total: {rate: 100k/s}
    established: {rate: 1M/s}     # large attachments run at full speed

  - name: icmp
    match: {protocol: icmp}
    per_source: {rate: 100/s, burst: 200}
    total: {rate: 10k/s}

  # Spam filters make many DNS queries, and the answers land here.
  - name: rest
    per_source: {rate: 5000/s}
    total: {rate: 50k/s}
