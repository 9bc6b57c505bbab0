# A demo federation on synthetic scans, with Prometheus and Grafana. `make up` starts it, and `make down` deletes it.
name: neurofed-demo

x-hardened: &hardened
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: [no-new-privileges]

x-node: &node
  <<: *hardened
  image: neurofed-node:${NEUROFED_VERSION:?start this with make up}
  restart: unless-stopped
  depends_on: [coordinator, sites, start]
  # $0 is the site's name.
  entrypoint:
    - sh
    - -c
    - |
      until test -e /state/sites/ready -a -s /state/invitations/$$0; do sleep 1; done
      exec neurofed node --data /state/sites/synthetic-sites/$$0 --invite /state/invitations/$$0 \
        --labels age --threads 1 --metrics 0.0.0.0:9465

services:
  coordinator:
    <<: *hardened
    image: neurofed-coordinator:${NEUROFED_VERSION:?start this with make up}
    command: [--public-address, "coordinator:7443"]
    restart: unless-stopped
    volumes: [coordinator:/state]

  # Generates the scans, once.
  sites:
    <<: *hardened
    image: neurofed-node:${NEUROFED_VERSION:?start this with make up}
    entrypoint: [sh, -c, "test -e /state/ready || (neurofed demo --sites-only --out /state && touch /state/ready)"]
    volumes: [sites:/state]

  # Does what an owner would, once: invites the sites, and submits a run.
  start:
    <<: *hardened
    image: neurofed-coordinator:${NEUROFED_VERSION:?start this with make up}
    depends_on: [coordinator]
    network_mode: service:coordinator
    environment:
      NEUROFED_STATE: /state/owner/coordinator
    entrypoint:
      - sh
      - -ec
      - |
        test -e /state/submitted && exit
        until neurofed sites >/dev/null 2>&1; do sleep 1; done
        for site in north south west; do
          test -s /state/$$site || neurofed invite $$site >/state/$$site 2>/dev/null
        done
        neurofed run /plan.yaml --detach
        touch /state/submitted
    volumes:
      - invitations:/state
      - coordinator:/state/owner:ro
      - ../examples/synthetic-brain-age.yaml:/plan.yaml:ro

  north:
    <<: *node
    command: [north]
    volumes: [north:/state, sites:/state/sites:ro, invitations:/state/invitations:ro]

  south:
    <<: *node
    command: [south]
    volumes: [south:/state, sites:/state/sites:ro, invitations:/state/invitations:ro]

  west:
    <<: *node
    command: [west]
    volumes: [west:/state, sites:/state/sites:ro, invitations:/state/invitations:ro]

  prometheus:
    <<: *hardened
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - prometheus:/prometheus
      - ./prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../k8s/neurofed/alerts.yaml:/etc/prometheus/alerts.yaml:ro

  grafana:
    image: ${GRAFANA_IMAGE:-grafana/grafana:12.2.0}
    restart: unless-stopped
    cap_drop: [ALL]
    security_opt: [no-new-privileges]
    depends_on: [prometheus]
    ports: ["127.0.0.1:3000:3000"]
    environment:
      # Anyone on this machine may look. There is no admin account, so no default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /dashboards/training.json
    volumes:
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/neurofed.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/neurofed.yaml:ro
      - ../k8s/neurofed/dashboards:/dashboards:ro

volumes:
  coordinator:
  invitations:
  sites:
  north:
  south:
  west:
  prometheus:
