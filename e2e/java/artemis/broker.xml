<!-- The security settings are those of `artemis create`, with the two grants of docs/artemis.md. -->
<configuration xmlns="urn:activemq">
  <core xmlns="urn:activemq:core">
    <name>test</name>
    <journal-type>NIO</journal-type>
    <journal-pool-files>10</journal-pool-files>
    <journal-file-size>10M</journal-file-size>
    <journal-buffer-timeout>100000</journal-buffer-timeout>
    <message-expiry-scan-period>500</message-expiry-scan-period>
    <address-queue-scan-period>1000</address-queue-scan-period>
    <max-disk-usage>100</max-disk-usage>
    <acceptors><!-- acceptors --></acceptors>
    <!-- cluster -->
    <!-- uuid-namespace -->
    <security-settings>
      <security-setting match="#">
        <permission type="createNonDurableQueue" roles="amq"/>
        <permission type="deleteNonDurableQueue" roles="amq"/>
        <permission type="createDurableQueue" roles="amq"/>
        <permission type="deleteDurableQueue" roles="amq"/>
        <permission type="createAddress" roles="amq"/>
        <permission type="deleteAddress" roles="amq"/>
        <permission type="consume" roles="amq"/>
        <permission type="browse" roles="amq"/>
        <permission type="send" roles="amq,_qs.anywhere"/>
        <permission type="manage" roles="amq"/>
      </security-setting>
      <security-setting match="temporary.#">
        <permission type="createNonDurableQueue" roles="amq"/>
        <permission type="deleteNonDurableQueue" roles="amq"/>
        <permission type="createAddress" roles="amq"/>
        <permission type="deleteAddress" roles="amq"/>
        <permission type="consume" roles="amq"/>
        <permission type="send" roles="amq,_qs.temporary"/>
      </security-setting>
    </security-settings>
    <!-- addresses -->
  </core>
</configuration>
