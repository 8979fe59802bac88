# A web server behind a CDN. Put your CDN's addresses in cdn.txt, then try it with:
#   weir attach eth0 -f web-behind-cdn.yaml --observe

rules:
  # Each CDN address carries thousands of visitors, so it gets a large tier. A tier is safer than
  # allow: the ranges are public, and a flood that forges them would have no limit at all.
  - name: cdn
    match:
      port: [80, 443]
      from:
        - file: cdn.txt
        # - {file: aws-ip-ranges.json, where: {service: CLOUDFRONT}}
    per_source: {rate: 50k/s}
    total: {rate: 1M/s}
    established: {rate: 10M/s}

  # Visitors who go round the CDN: certificate checks, monitoring and scanners.
  - name: direct-connections
    match: {protocol: tcp, syn: true, port: [80, 443]}
    per_source: {rate: 20/s, burst: 100}
    per_subnet: {rate: 200/s}
    total: {rate: 2000/s}

  - name: direct-quic
    match: {protocol: udp, port: 443}
    per_source: {rate: 5000/s}
    total: {rate: 50k/s}

  # SSH and the rest have their own total, so a flood of the web ports does not use it up.
  - name: other-connections
    match: {protocol: tcp, syn: true}
    per_source: {rate: 20/s, burst: 100}
    total: {rate: 2000/s}

  - name: tcp
    match: {protocol: tcp}
    per_source: {rate: 2000/s}
    total: {rate: 100k/s}
    established: {rate: 1M/s}     # uploads and deployments run at full speed

  - name: icmp
    match: {protocol: icmp}
    per_source: {rate: 100/s, burst: 200}
    total: {rate: 10k/s}

  - name: rest
    per_source: {rate: 2000/s}
    total: {rate: 20k/s}
