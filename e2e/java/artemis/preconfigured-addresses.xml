<!-- What a company's broker has before queueside arrives. QUEUESIDE_PRECONFIGURED=1 selects it. -->
<address-settings>
  <address-setting match="#">
    <dead-letter-address>DLQ</dead-letter-address>
    <auto-create-dead-letter-resources>true</auto-create-dead-letter-resources>
    <expiry-address>ExpiryQueue</expiry-address>
    <auto-create-expiry-resources>true</auto-create-expiry-resources>
    <max-delivery-attempts>3</max-delivery-attempts>
    <redelivery-delay>1000</redelivery-delay>
    <redelivery-delay-multiplier>2.0</redelivery-delay-multiplier>
    <max-redelivery-delay>4000</max-redelivery-delay>
    <max-size-bytes>64M</max-size-bytes>
    <address-full-policy>PAGE</address-full-policy>
    <page-limit-bytes>10G</page-limit-bytes>
    <page-full-policy>FAIL</page-full-policy>
    <auto-create-queues>true</auto-create-queues>
    <auto-create-addresses>true</auto-create-addresses>
    <auto-delete-queues>true</auto-delete-queues>
    <auto-delete-queues-delay>60000</auto-delete-queues-delay>
    <auto-delete-addresses>true</auto-delete-addresses>
    <auto-delete-addresses-delay>60000</auto-delete-addresses-delay>
    <config-delete-queues>FORCE</config-delete-queues>
    <config-delete-addresses>FORCE</config-delete-addresses>
    <config-delete-diverts>FORCE</config-delete-diverts>
    <send-to-dla-on-no-route>true</send-to-dla-on-no-route>
    <slow-consumer-threshold>1</slow-consumer-threshold>
    <slow-consumer-check-period>600</slow-consumer-check-period>
    <slow-consumer-policy>NOTIFY</slow-consumer-policy>
    <redistribution-delay>5000</redistribution-delay>
    <enable-ingress-timestamp>true</enable-ingress-timestamp>
  </address-setting>
  <address-setting match="erp.telemetry.#">
    <max-size-messages>1000</max-size-messages>
    <address-full-policy>DROP</address-full-policy>
    <expiry-delay>60000</expiry-delay>
  </address-setting>
</address-settings>
<diverts>
  <divert name="erp-audit">
    <address>erp.invoices</address>
    <forwarding-address>erp.audit</forwarding-address>
    <exclusive>false</exclusive>
  </divert>
</diverts>
<addresses>
  <address name="DLQ"><anycast><queue name="DLQ"/></anycast></address>
  <address name="ExpiryQueue"><anycast><queue name="ExpiryQueue"/></anycast></address>
  <address name="erp.invoices"><anycast><queue name="erp.invoices"/></anycast></address>
  <address name="erp.audit"><anycast><queue name="erp.audit"/></anycast></address>
  <address name="erp.prices"><anycast><queue name="erp.prices" exclusive="true"/></anycast></address>
  <address name="erp.events"><multicast><queue name="erp.dashboard"/></multicast></address>
</addresses>
