import java.util.ArrayList;
import java.util.List;
import org.apache.activemq.broker.BrokerPlugin;
import org.apache.activemq.broker.BrokerService;
import org.apache.activemq.broker.region.DestinationInterceptor;
import org.apache.activemq.broker.region.policy.AbortSlowConsumerStrategy;
import org.apache.activemq.broker.region.policy.DiscardingDeadLetterStrategy;
import org.apache.activemq.broker.region.policy.PolicyEntry;
import org.apache.activemq.broker.region.virtual.CompositeQueue;
import org.apache.activemq.broker.region.virtual.VirtualDestination;
import org.apache.activemq.broker.region.virtual.VirtualDestinationInterceptor;
import org.apache.activemq.broker.region.virtual.VirtualTopic;
import org.apache.activemq.broker.util.LoggingBrokerPlugin;
import org.apache.activemq.command.ActiveMQDestination;
import org.apache.activemq.command.ActiveMQQueue;
import org.apache.activemq.command.ActiveMQTopic;
import org.apache.activemq.plugin.DiscardingDLQBrokerPlugin;
import org.apache.activemq.plugin.StatisticsBrokerPlugin;

/**
 * The configuration of a broker that other teams already use. Settings that lose messages apply only to their
 * destinations, so every queueside resource must still be Ready.
 */
final class CompanyConfiguration {
  private CompanyConfiguration() {}

  /** Adds policies, plugins, virtual destinations and foreign destinations. {@code queuePolicy} matches all queues. */
  static void apply(
      BrokerService broker, PolicyEntry queuePolicy, List<PolicyEntry> policies, List<BrokerPlugin> plugins) {
    broker.setSchedulePeriodForDestinationPurge(1000);
    broker.setOfflineDurableSubscriberTimeout(86_400_000);

    var slowConsumerStrategy = new AbortSlowConsumerStrategy();
    slowConsumerStrategy.setMaxSlowDuration(3_600_000);
    queuePolicy.setSlowConsumerStrategy(slowConsumerStrategy);
    queuePolicy.setMemoryLimit(256L << 20);
    queuePolicy.setProducerFlowControl(false);
    queuePolicy.setMaxPageSize(400);
    queuePolicy.setAdvisoryForSlowConsumers(true);
    queuePolicy.setAdvisoryWhenFull(true);
    queuePolicy.setSendDuplicateFromStoreToDLQ(true);

    var metricsPolicy = new PolicyEntry();
    metricsPolicy.setQueue("metrics.>");
    metricsPolicy.setPrioritizedMessages(true);
    metricsPolicy.setDeadLetterStrategy(new DiscardingDeadLetterStrategy());
    policies.add(metricsPolicy);
    var sessionPolicy = new PolicyEntry();
    sessionPolicy.setQueue("portal.session.>");
    sessionPolicy.setGcInactiveDestinations(true);
    sessionPolicy.setInactiveTimeoutBeforeGC(1000);
    policies.add(sessionPolicy);

    var discardingPlugin = new DiscardingDLQBrokerPlugin();
    discardingPlugin.setDropAll(false);
    discardingPlugin.setDropOnly("erp\\.heartbeat");
    plugins.addAll(List.of(discardingPlugin, new LoggingBrokerPlugin(), new StatisticsBrokerPlugin()));

    var defaultTopics = new VirtualTopic();
    defaultTopics.setName("VirtualTopic.>");
    defaultTopics.setConcurrentSend(true);
    var erpTopics = new VirtualTopic();
    erpTopics.setName("erp.events.>");
    erpTopics.setPrefix("Subscriber.*.");
    erpTopics.setSelectorAware(true);
    var invoices = new CompositeQueue();
    invoices.setName("erp.invoices");
    invoices.setForwardTo(new ArrayList<>(List.of(new ActiveMQQueue("erp.ledger"), new ActiveMQTopic("erp.audit"))));
    var interceptor = new VirtualDestinationInterceptor();
    var virtualDestinations = new ArrayList<VirtualDestination>(List.of(erpTopics, invoices));
    // Explicit interceptors replace the default virtual topics, so useVirtualTopics has no effect by itself.
    if (broker.isUseVirtualTopics()) {
      virtualDestinations.addFirst(defaultTopics);
    }
    interceptor.setVirtualDestinations(virtualDestinations.toArray(VirtualDestination[]::new));
    broker.setDestinationInterceptors(new DestinationInterceptor[] {interceptor});

    broker.setDestinations(
        new ActiveMQDestination[] {
          new ActiveMQQueue("erp.ledger"),
          new ActiveMQQueue("erp.heartbeat"),
          new ActiveMQQueue("metrics.cpu"),
          new ActiveMQQueue("Consumer.crm.VirtualTopic.customers"),
          new ActiveMQTopic("VirtualTopic.customers"),
          new ActiveMQTopic("erp.audit"),
        });
  }
}
