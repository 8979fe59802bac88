# A game server: UDP on 27015 to 27030, and a TCP game on 25565. Change the ports to yours.
# Try it first with: weir attach eth0 -f game-server.yaml --observe

rules:
  # These ports belong to services that attackers bounce floods off, and never to a player.
  - name: reflected
    match: {protocol: udp, port: 27015-27030, source_port: [19, 53, 123, 161, 389, 1900]}
    total: {rate: 100/s}

  # A player at 128 ticks sends about 130 packets a second. This leaves room for a household.
  # When the total runs out, those who were already playing go first.
  - name: game-udp
    match: {protocol: udp, port: 27015-27030}
    per_source: {rate: 1000/s, burst: 2000, bandwidth: 10Mbit/s}
    per_subnet: {rate: 10k/s}
    total: {rate: 50k/s}          # about twice a full server

  - name: game-connections
    match: {protocol: tcp, syn: true, port: 25565}
    per_source: {rate: 2/s, burst: 20}
    total: {rate: 1000/s}
    # ban: {after: 10s, for: 10m} # opt-in: a forger can get a player banned from this rule

  - name: other-connections
    match: {protocol: tcp, syn: true}
    per_source: {rate: 20/s, burst: 100}
    total: {rate: 2000/s}

  # A dropped TCP packet is felt as lag, so open connections get far more than they need.
  - name: tcp
    match: {protocol: tcp}
    per_source: {rate: 2000/s}
    total: {rate: 100k/s}
    established: {rate: 1M/s}

  - name: icmp
    match: {protocol: icmp}
    per_source: {rate: 100/s, burst: 200}
    total: {rate: 10k/s}

  - name: rest
    per_source: {rate: 2000/s}
    total: {rate: 20k/s}
