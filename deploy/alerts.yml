# Prometheus alert rules. Test them with: promtool test rules deploy/alerts.test.yml
#
# Expiry is judged as a share of the lifetime, so one rule suits an hour and a year.
groups:
  - name: freshtls
    rules:
      # consul-template renews with 5-14% left, so only less than that is late. For a one-hour
      # certificate 4% is 144 s, which leaves no time for a `for`.
      - alert: FreshtlsRenewalOverdue
        expr: |
          freshtls_cert_not_after_timestamp_seconds{role="leaf"} - time()
            < 0.04 * (freshtls_cert_not_after_timestamp_seconds - freshtls_cert_not_before_timestamp_seconds)
        labels:
          severity: critical
        annotations:
          summary: "The certificate of {{ $labels.identity }} was not renewed. Check its writer."

      - alert: FreshtlsReloadFailing
        expr: freshtls_last_reload_successful == 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.identity }} cannot load its new files. The log says why."

      # No `for`: with a fall-back the clock is running, and without one calls are failing.
      - alert: FreshtlsCertificateRefused
        expr: freshtls_cert_refused > 0
        labels:
          severity: critical
        annotations:
          summary: "Servers refuse the current certificate of {{ $labels.identity }}. The log says which, and why."

      # One stray refusal leaves the window before the `for` is up.
      - alert: FreshtlsHandshakesRefused
        expr: increase(freshtls_handshakes_total{result=~"refused|untrusted"}[3m]) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Handshakes of {{ $labels.identity }} keep ending as {{ $labels.result }}."

      # A tenth of the lifetime, but no earlier than 30 days before.
      - alert: FreshtlsCaNearExpiry
        expr: |
          freshtls_cert_not_after_timestamp_seconds{role=~"ca|chain"} - time()
            < clamp_max(0.1 * (freshtls_cert_not_after_timestamp_seconds - freshtls_cert_not_before_timestamp_seconds), 30 * 86400)
        labels:
          severity: warning
        annotations:
          summary: "The {{ $labels.role }} of {{ $labels.identity }} expires soon."

      - alert: FreshtlsTokenRenewalFailing
        expr: freshtls_last_renewal_successful{kind="token"} == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "The token {{ $labels.identity }} cannot be renewed. The log says why."

      - alert: FreshtlsCrlOverdue
        expr: freshtls_crl_next_update_timestamp_seconds < time()
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "A revocation list of {{ $labels.identity }} is overdue. Fetch it again."

      # Name the scrape job freshtls-proxy, or change it here.
      - alert: FreshtlsProxyDown
        expr: up{job="freshtls-proxy"} == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "The proxy at {{ $labels.instance }} is down, so its clients wait or fail."

      - alert: FreshtlsProxyFailingRequests
        expr: |
          sum without (class) (rate(freshtls_proxy_requests_total{class="5xx"}[5m]))
            > 0.1 * sum without (class) (rate(freshtls_proxy_requests_total[5m]))
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "Over a tenth of the requests on route {{ $labels.route }} fail. /status says why."

      - alert: FreshtlsRouteWaiting
        expr: freshtls_proxy_route_up == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "Route {{ $labels.route }} cannot load its identity or listen. /status says why."

      - alert: FreshtlsRouteFileFailing
        expr: freshtls_proxy_last_reload_successful == 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "The route file has a mistake, and the proxy would not start with it. /status says why."

      - alert: FreshtlsCheckCritical
        expr: freshtls_check_status == 2
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "freshtls check finds a fault with {{ $labels.identity }}. Run it by hand for the fix."

      # Name the scrape job freshtls-renew, or change it here.
      - alert: FreshtlsRenewDown
        expr: up{job="freshtls-renew"} == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "freshtls renew at {{ $labels.instance }} is down, so its certificates will expire."

      # The loop plans every second, and its longest step takes under a minute.
      - alert: FreshtlsRenewStalled
        expr: time() - freshtls_renew_last_plan_timestamp_seconds > 300
        labels:
          severity: critical
        annotations:
          summary: "The renewal of {{ $labels.identity }} has stalled. Check its directory's mount and its command."

      # A quarter of the way from due to the end. There is no `for`, which a short lifetime would not outlast.
      - alert: FreshtlsRenewLate
        expr: |
          time() - freshtls_renew_due_timestamp_seconds
            > 0.25 * (freshtls_renew_end_timestamp_seconds - freshtls_renew_due_timestamp_seconds)
        labels:
          severity: critical
        annotations:
          summary: "The certificate of {{ $labels.identity }} is overdue for renewal. /status says why."

      # The files are new, so no expiry shows, but the process may still serve the old ones.
      - alert: FreshtlsRenewNotServed
        expr: freshtls_renew_confirmed == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "The process of {{ $labels.identity }} is not known to use valid files. /status says why."

      - alert: FreshtlsRenewConfigFailing
        expr: freshtls_renew_last_reload_successful == 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "The config of freshtls renew has a mistake, and it would not start with it. /status says why."

      - alert: FreshtlsRenewStepFailing
        expr: freshtls_renew_last_step_successful == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The {{ $labels.step }} step of {{ $labels.identity }} keeps failing. /status says why."

      - alert: FreshtlsRenewRolledBack
        expr: increase(freshtls_renew_steps_total{step="roll_back",result="done"}[30m]) > 0
        labels:
          severity: critical
        annotations:
          summary: "New files of {{ $labels.identity }} broke their process, and the old ones are back."
