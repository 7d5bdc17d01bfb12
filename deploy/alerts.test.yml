# promtool test rules deploy/alerts.test.yml
# The clock starts at 0, so certificates that began earlier have negative dates.
rule_files:
  - alerts.yml
evaluation_interval: 1m
tests:
  - name: a one-hour certificate is late only below 5%, and stays so once expired
    interval: 1m
    input_series:
      - series: 'freshtls_cert_not_before_timestamp_seconds{identity="hour",role="leaf"}'
        values: '0+0x70'
      - series: 'freshtls_cert_not_after_timestamp_seconds{identity="hour",role="leaf"}'
        values: '3600+0x70'
    alert_rule_test:
      - eval_time: 57m
        alertname: FreshtlsRenewalOverdue
        exp_alerts: []
      - eval_time: 58m
        alertname: FreshtlsRenewalOverdue
        exp_alerts:
          - exp_labels: {identity: hour, role: leaf, severity: critical}
            exp_annotations:
              summary: The certificate of hour was not renewed.
              action: Find out why its writer has stopped, and have it renew now.
              manual: docs/reloading.md#when-no-new-files-come
      - eval_time: 65m
        alertname: FreshtlsRenewalOverdue
        exp_alerts:
          - exp_labels: {identity: hour, role: leaf, severity: critical}
            exp_annotations:
              summary: The certificate of hour was not renewed.
              action: Find out why its writer has stopped, and have it renew now.
              manual: docs/reloading.md#when-no-new-files-come

  - name: a one-year certificate is late with 14 days left, and not with 19
    interval: 1m
    input_series:
      - series: 'freshtls_cert_not_before_timestamp_seconds{identity="late",role="leaf"}'
        values: '-30326400+0x70'
      - series: 'freshtls_cert_not_after_timestamp_seconds{identity="late",role="leaf"}'
        values: '1209600+0x70'
      - series: 'freshtls_cert_not_before_timestamp_seconds{identity="fine",role="leaf"}'
        values: '-29894400+0x70'
      - series: 'freshtls_cert_not_after_timestamp_seconds{identity="fine",role="leaf"}'
        values: '1641600+0x70'
    alert_rule_test:
      - eval_time: 1m
        alertname: FreshtlsRenewalOverdue
        exp_alerts:
          - exp_labels: {identity: late, role: leaf, severity: critical}
            exp_annotations:
              summary: The certificate of late was not renewed.
              action: Find out why its writer has stopped, and have it renew now.
              manual: docs/reloading.md#when-no-new-files-come

  - name: a reload that keeps failing alerts until it works
    interval: 1m
    input_series:
      - series: 'freshtls_last_reload_successful{identity="a"}'
        values: '1 0 1 0 0 0 1'
    alert_rule_test:
      - eval_time: 1m
        alertname: FreshtlsReloadFailing
        exp_alerts: []
      - eval_time: 5m
        alertname: FreshtlsReloadFailing
        exp_alerts:
          - exp_labels: {identity: a, severity: warning}
            exp_annotations:
              summary: a cannot load its new files.
              action: Repair the file that the log names.
              manual: docs/reloading.md#when-the-new-files-are-bad
      - eval_time: 6m
        alertname: FreshtlsReloadFailing
        exp_alerts: []

  - name: steady refusals alert, and a stray one does not
    interval: 1m
    input_series:
      - series: 'freshtls_handshakes_total{identity="a",result="refused"}'
        values: '0+1x10'
      - series: 'freshtls_handshakes_total{identity="a",result="ok"}'
        values: '0+9x10'
      - series: 'freshtls_handshakes_total{identity="b",result="untrusted"}'
        values: '0 1+0x9'
    alert_rule_test:
      - eval_time: 3m
        alertname: FreshtlsHandshakesRefused
        exp_alerts: []
      - eval_time: 7m
        alertname: FreshtlsHandshakesRefused
        exp_alerts:
          - exp_labels: {identity: a, result: refused, severity: warning}
            exp_annotations:
              summary: Handshakes of a keep ending as refused.
              action: Run freshtls check on that host, and do what it says.
              manual: docs/check.md#findings

  - name: a CA alerts at a tenth of its life, or at 30 days
    interval: 1m
    input_series:
      - series: 'freshtls_cert_not_before_timestamp_seconds{identity="late",role="ca"}'
        values: '-312854400+0x70'
      - series: 'freshtls_cert_not_after_timestamp_seconds{identity="late",role="ca"}'
        values: '2505600+0x70'
      - series: 'freshtls_cert_not_before_timestamp_seconds{identity="fine",role="ca"}'
        values: '-312681600+0x70'
      - series: 'freshtls_cert_not_after_timestamp_seconds{identity="fine",role="ca"}'
        values: '2678400+0x70'
      - series: 'freshtls_cert_not_before_timestamp_seconds{identity="hour",role="chain"}'
        values: '0+0x70'
      - series: 'freshtls_cert_not_after_timestamp_seconds{identity="hour",role="chain"}'
        values: '3600+0x70'
      - series: 'freshtls_cert_not_before_timestamp_seconds{identity="hour",role="leaf"}'
        values: '0+0x70'
      - series: 'freshtls_cert_not_after_timestamp_seconds{identity="hour",role="leaf"}'
        values: '3600+0x70'
    alert_rule_test:
      - eval_time: 50m
        alertname: FreshtlsCaNearExpiry
        exp_alerts:
          - exp_labels: {identity: late, role: ca, severity: warning}
            exp_annotations:
              summary: The ca of late expires soon.
              action: Rotate that CA now, since every certificate under it ends with it.
              manual: docs/rotating-a-ca.md#rotating-a-ca
      - eval_time: 55m
        alertname: FreshtlsCaNearExpiry
        exp_alerts:
          - exp_labels: {identity: late, role: ca, severity: warning}
            exp_annotations:
              summary: The ca of late expires soon.
              action: Rotate that CA now, since every certificate under it ends with it.
              manual: docs/rotating-a-ca.md#rotating-a-ca
          - exp_labels: {identity: hour, role: chain, severity: warning}
            exp_annotations:
              summary: The chain of hour expires soon.
              action: Rotate that CA now, since every certificate under it ends with it.
              manual: docs/rotating-a-ca.md#rotating-a-ca

  - name: a token that keeps failing to renew alerts
    interval: 1m
    input_series:
      - series: 'freshtls_last_renewal_successful{identity="a",kind="token"}'
        values: '1 0 0 0 1'
    alert_rule_test:
      - eval_time: 2m
        alertname: FreshtlsTokenRenewalFailing
        exp_alerts: []
      - eval_time: 3m
        alertname: FreshtlsTokenRenewalFailing
        exp_alerts:
          - exp_labels: {identity: a, kind: token, severity: warning}
            exp_annotations:
              summary: The token a cannot be renewed.
              action: Unseal Vault, or give the process a new token or secret ID.
              manual: docs/credentials.md#logging-in-to-vault
      - eval_time: 4m
        alertname: FreshtlsTokenRenewalFailing
        exp_alerts: []

  - name: an overdue revocation list alerts until it is replaced
    interval: 1m
    input_series:
      - series: 'freshtls_crl_next_update_timestamp_seconds{identity="a"}'
        values: '120+0x10 9000'
    alert_rule_test:
      - eval_time: 4m
        alertname: FreshtlsCrlOverdue
        exp_alerts: []
      - eval_time: 9m
        alertname: FreshtlsCrlOverdue
        exp_alerts:
          - exp_labels: {identity: a, severity: warning}
            exp_annotations:
              summary: A revocation list of a is overdue.
              action: Fetch each issuer's list again, and find out why that has stopped.
              manual: docs/servers.md#revocation
      - eval_time: 11m
        alertname: FreshtlsCrlOverdue
        exp_alerts: []

  - name: a refused certificate fires at once, and clears when it is accepted
    interval: 1m
    input_series:
      - series: 'freshtls_cert_refused{identity="web"}'
        values: '0 0 2 0'
    alert_rule_test:
      - eval_time: 2m
        alertname: FreshtlsCertificateRefused
        exp_alerts:
          - exp_labels: {identity: web, severity: critical}
            exp_annotations:
              summary: Servers refuse the current certificate of web.
              action: Have the servers that the log names load the new CA, which for Vault takes a restart.
              manual: docs/reloading.md#when-a-server-refuses-the-new-certificate
      - eval_time: 3m
        alertname: FreshtlsCertificateRefused
        exp_alerts: []

  - name: a proxy that is down, waits for an identity, or has a bad route file; but not for a moment
    interval: 1m
    input_series:
      - series: 'up{job="freshtls-proxy",instance="a"}'
        values: '1 0 1 0 0 0'
      - series: 'freshtls_proxy_route_up{route="vault"}'
        values: '0 0 1 0 0 0'
      - series: 'freshtls_proxy_last_reload_successful'
        values: '1 1 1 0 0 0'
    alert_rule_test:
      - {eval_time: 1m, alertname: FreshtlsProxyDown, exp_alerts: []}
      - {eval_time: 1m, alertname: FreshtlsRouteWaiting, exp_alerts: []}
      - {eval_time: 1m, alertname: FreshtlsRouteFileFailing, exp_alerts: []}
      - eval_time: 5m
        alertname: FreshtlsProxyDown
        exp_alerts:
          - exp_labels: {job: freshtls-proxy, instance: a, severity: critical}
            exp_annotations:
              summary: The proxy at a is down, so its clients wait or fail.
              action: Read journalctl -p err -u freshtls-proxy, and start the unit.
              manual: docs/proxy.md#stops-and-restarts
      - eval_time: 5m
        alertname: FreshtlsRouteWaiting
        exp_alerts:
          - exp_labels: {route: vault, severity: critical}
            exp_annotations:
              summary: Route vault cannot load its identity or listen.
              action: Supply the file or free the address that /status names.
              manual: docs/proxy.md#the-route-file
      - eval_time: 5m
        alertname: FreshtlsRouteFileFailing
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The route file has a mistake, and the proxy would not start with it.
              action: Correct the line that /status names, and reload the unit.
              manual: docs/proxy.md#the-route-file

  - name: a route that fails a fifth of its requests, beside one that fails a hundredth
    interval: 1m
    input_series:
      - {series: 'freshtls_proxy_requests_total{route="bad",class="2xx"}', values: '0+80x10'}
      - {series: 'freshtls_proxy_requests_total{route="bad",class="5xx"}', values: '0+20x10'}
      - {series: 'freshtls_proxy_requests_total{route="good",class="2xx"}', values: '0+99x10'}
      - {series: 'freshtls_proxy_requests_total{route="good",class="5xx"}', values: '0+1x10'}
    alert_rule_test:
      - eval_time: 8m
        alertname: FreshtlsProxyFailingRequests
        exp_alerts:
          - exp_labels: {route: bad, severity: critical}
            exp_annotations:
              summary: Over a tenth of the requests on route bad fail.
              action: Mend the upstream error that /status shows for that route.
              manual: docs/proxy.md#watching-it

  - name: a check that stays critical, beside one that only warns
    interval: 1m
    input_series:
      - {series: 'freshtls_check_status{identity="nomad"}', values: '2+0x10'}
      - {series: 'freshtls_check_status{identity="vault"}', values: '1+0x10'}
    alert_rule_test:
      - eval_time: 6m
        alertname: FreshtlsCheckCritical
        exp_alerts:
          - exp_labels: {identity: nomad, severity: critical}
            exp_annotations:
              summary: freshtls check finds a fault with nomad.
              action: Run freshtls check on that host, and do what it says.
              manual: docs/check.md#findings

  - name: a renewal that is taken back, and whose step then keeps failing
    interval: 1m
    input_series:
      - {series: 'freshtls_renew_last_step_successful{identity="nomad",step="write"}', values: '1 1 0+0x10'}
      - {series: 'freshtls_renew_steps_total{identity="nomad",step="roll_back",result="done"}', values: '0 0 1+0x10'}
    alert_rule_test:
      - {eval_time: 1m, alertname: FreshtlsRenewRolledBack, exp_alerts: []}
      - {eval_time: 4m, alertname: FreshtlsRenewStepFailing, exp_alerts: []}
      - eval_time: 3m
        alertname: FreshtlsRenewRolledBack
        exp_alerts:
          - exp_labels: {identity: nomad, step: roll_back, result: done, severity: critical}
            exp_annotations:
              summary: New files of nomad broke their process, and the old ones are back.
              action: Correct the role or the names before the old certificate ends, and reload the unit.
              manual: docs/renew.md#what-it-does
      - eval_time: 8m
        alertname: FreshtlsRenewStepFailing
        exp_alerts:
          - exp_labels: {identity: nomad, step: write, severity: warning}
            exp_annotations:
              summary: The write step of nomad keeps failing.
              action: Mend what /status reports for that step, such as a sealed Vault or a dead secret ID.
              manual: docs/running-a-cluster.md#being-on-call

  - name: a one-hour certificate that renew has not renewed is late with a quarter of an hour left
    interval: 1m
    input_series:
      - {series: 'freshtls_renew_due_timestamp_seconds{identity="nomad"}', values: '2400+0x60'}
      - {series: 'freshtls_renew_end_timestamp_seconds{identity="nomad"}', values: '3600+0x60'}
    alert_rule_test:
      - {eval_time: 45m, alertname: FreshtlsRenewLate, exp_alerts: []}
      - eval_time: 46m
        alertname: FreshtlsRenewLate
        exp_alerts:
          - exp_labels: {identity: nomad, severity: critical}
            exp_annotations:
              summary: The certificate of nomad is overdue for renewal.
              action: Mend what /status reports for the step issue or try, and reload the unit.
              manual: docs/running-a-cluster.md#being-on-call

  - name: a renewal that is confirmed within a minute is no alert, and one that is not is
    interval: 1m
    input_series:
      - {series: 'freshtls_renew_confirmed{identity="nomad"}', values: '1 0 0 1 0 0 0'}
    alert_rule_test:
      - {eval_time: 2m, alertname: FreshtlsRenewNotServed, exp_alerts: []}
      - eval_time: 6m
        alertname: FreshtlsRenewNotServed
        exp_alerts:
          - exp_labels: {identity: nomad, severity: critical}
            exp_annotations:
              summary: The process of nomad is not known to use valid files.
              action: Start the process, or mend what /status reports for the step signal or verify.
              manual: docs/running-a-cluster.md#being-on-call
