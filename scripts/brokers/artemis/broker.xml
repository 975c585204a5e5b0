<configuration xmlns="urn:activemq">
  <core xmlns="urn:activemq:core">
    <name>triggerd</name>
    <security-enabled>true</security-enabled>
    <persistence-enabled>true</persistence-enabled>
    <journal-type>NIO</journal-type>
    <journal-datasync>true</journal-datasync>
    <journal-pool-files>10</journal-pool-files>
    <max-disk-usage>100</max-disk-usage>

    <acceptors>
      <acceptor name="plain">tcp://127.0.0.1:@PORT@?protocols=AMQP,CORE;tcpSendBufferSize=1048576;tcpReceiveBufferSize=1048576</acceptor>
      <acceptor name="tls">tcp://127.0.0.1:@TLS_PORT@?protocols=AMQP,CORE;sslEnabled=true;keyStoreType=PEM;keyStorePath=server.both.pem;trustStoreType=PEM;trustStorePath=ca.pem;wantClientAuth=true</acceptor>
    </acceptors>

    <security-settings>
      <security-setting match="#">
        <permission type="createAddress" roles="amq"/>
        <permission type="deleteAddress" roles="amq"/>
        <permission type="createDurableQueue" roles="amq"/>
        <permission type="deleteDurableQueue" roles="amq"/>
        <permission type="createNonDurableQueue" roles="amq"/>
        <permission type="deleteNonDurableQueue" roles="amq"/>
        <permission type="send" roles="amq"/>
        <permission type="consume" roles="amq"/>
        <permission type="browse" roles="amq"/>
        <permission type="manage" roles="amq"/>
      </security-setting>
    </security-settings>

    <!-- These behave as in a broker made by `artemis create`. -->
    <address-settings>
      <address-setting match="#">
        <dead-letter-address>DLQ</dead-letter-address>
        <expiry-address>ExpiryQueue</expiry-address>
        <address-full-policy>PAGE</address-full-policy>
        <max-read-page-bytes>20M</max-read-page-bytes>
        <auto-create-addresses>true</auto-create-addresses>
        <auto-create-queues>true</auto-create-queues>
        <auto-delete-addresses>false</auto-delete-addresses>
        <auto-delete-queues>false</auto-delete-queues>
      </address-setting>
    </address-settings>

    <addresses>
      <address name="DLQ">
        <anycast><queue name="DLQ"/></anycast>
      </address>
      <address name="ExpiryQueue">
        <anycast><queue name="ExpiryQueue"/></anycast>
      </address>
    </addresses>
  </core>
</configuration>
