<!--
  The rules of conf/jolokia-access.xml in ActiveMQ Classic 6.3.3 to 6.4.1 that apply to the operator: POST only, a
  loopback Origin, and no operation that <allow> does not name. The release publishes that file in no Maven artifact.
  The fixture inserts the lines that docs/activemq-classic.md gives.
-->
<restrict>
  <http><method>post</method></http>
  <cors>
    <allow-origin>http://localhost:8161</allow-origin>
    <allow-origin>http://127.0.0.1:8161</allow-origin>
    <strict-checking/>
  </cors>
  <commands>
    <command>read</command>
    <command>list</command>
    <command>version</command>
    <command>search</command>
  </commands>
  <allow>
    <mbean>
      <name>org.apache.activemq:type=Broker,brokerName=*</name>
      <operation>queryQueues</operation>
      <operation>queryTopics</operation>
      <operation>browseQueue</operation>
    </mbean>
    <!-- Only the tests' broker has this MBean. -->
    <mbean>
      <name>test:type=Connections</name>
      <operation>*</operation>
    </mbean>
  </allow>
  <!-- The documented edit leaves these entries in place. They have no effect while exec is not in <commands>. -->
  <deny>
    <mbean>
      <name>org.apache.activemq:type=Broker,brokerName=*</name>
      <operation>addQueue*</operation>
      <operation>removeQueue*</operation>
      <operation>addTopic*</operation>
      <operation>removeTopic*</operation>
    </mbean>
  </deny>
</restrict>
