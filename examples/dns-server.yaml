# An authoritative DNS server. Try it first with: weir attach eth0 -f dns-server.yaml --observe

allow:
  # - 192.0.2.53                  # your primaries, secondaries and monitoring

rules:
  # A large public resolver asks for millions of people from a few addresses, so leave it room.
  # There is no ban: a query's source is easily forged, and a ban would cut off the resolver it names.
  - name: dns-udp
    match: {protocol: udp, port: 53}
    per_source: {rate: 1000/s, burst: 2000}
    per_subnet: {rate: 10k/s}     # a reflection attack often forges a whole /24
    total: {rate: 100k/s}         # set this a little under what the server can answer

  - name: dns-tcp-connections
    match: {protocol: tcp, syn: true, port: [53, 853]}
    per_source: {rate: 100/s, burst: 200}
    total: {rate: 10k/s}

  # SSH and the rest have their own total, so a flood of port 53 does not use it up.
  - name: other-connections
    match: {protocol: tcp, syn: true}
    per_source: {rate: 20/s, burst: 100}
    total: {rate: 2000/s}

  - name: tcp
    match: {protocol: tcp}
    per_source: {rate: 2000/s}
    total: {rate: 100k/s}
    established: {rate: 1M/s}     # zone transfers run at full speed

  - name: icmp
    match: {protocol: icmp}
    per_source: {rate: 100/s, burst: 200}
    total: {rate: 10k/s}

  # Answers to the host's own queries land here, and so does reflected junk.
  - name: rest
    per_source: {rate: 2000/s}
    total: {rate: 20k/s}
