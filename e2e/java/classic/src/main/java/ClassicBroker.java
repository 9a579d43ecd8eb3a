import java.io.InputStream;
import java.lang.management.ManagementFactory;
import java.nio.file.Files;
import java.nio.file.Path;
import java.security.KeyFactory;
import java.security.KeyStore;
import java.security.Principal;
import java.security.cert.Certificate;
import java.security.cert.CertificateFactory;
import java.security.spec.PKCS8EncodedKeySpec;
import java.util.ArrayList;
import java.util.Base64;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.Set;
import javax.management.ObjectName;
import javax.net.ssl.KeyManagerFactory;
import javax.net.ssl.SSLContext;
import javax.net.ssl.TrustManagerFactory;
import org.apache.activemq.broker.BrokerPlugin;
import org.apache.activemq.broker.BrokerService;
import org.apache.activemq.broker.region.policy.ConstantPendingMessageLimitStrategy;
import org.apache.activemq.broker.region.policy.DiscardingDeadLetterStrategy;
import org.apache.activemq.broker.region.policy.IndividualDeadLetterStrategy;
import org.apache.activemq.broker.region.policy.PolicyEntry;
import org.apache.activemq.broker.region.policy.PolicyMap;
import org.apache.activemq.security.AuthorizationEntry;
import org.apache.activemq.security.AuthorizationPlugin;
import org.apache.activemq.security.DefaultAuthorizationMap;
import org.apache.activemq.security.SimpleAuthenticationPlugin;
import org.apache.activemq.security.TempDestinationAuthorizationEntry;
import org.apache.activemq.util.IntrospectionSupport;

/**
 * Runs ActiveMQ Classic with a transport connector for each argument.
 *
 * <p>It has the settings of the shipped activemq.xml, plus those that docs/activemq-classic.md recommends. The file
 * classic.properties in the working directory changes them:
 *
 * <ul>
 *   <li>{@code shipped=true} omits the recommended settings and all security.
 *   <li>{@code preconfigured=true} adds {@link CompanyConfiguration}.
 *   <li>{@code discardDeadLetters=true} selects the discarding dead-letter strategy.
 *   <li>{@code broker.NAME} sets a property of the broker, and {@code policy.NAME} one of every queue's policy.
 * </ul>
 */
public final class ClassicBroker {
  private record Group(String getName) implements Principal {}

  private static final Principal ADMINS = new Group("admins");
  private static final Principal APPS = new Group("apps");
  private static final Set<Object> ALL_GROUPS = Set.of(ADMINS, APPS);

  private ClassicBroker() {}

  public static void main(String[] connectorUris) throws Exception {
    var broker = new BrokerService();
    broker.setBrokerName("test");
    broker.setDataDirectory("data");
    broker.getManagementContext().setCreateConnector(false);
    var settings = new Properties();
    try (InputStream input = Files.newInputStream(Path.of("classic.properties"))) {
      settings.load(input);
    }
    configureBroker(broker, settings);
    for (String connectorUri : connectorUris) {
      if (connectorUri.contains("+ssl")) {
        SSLContext.setDefault(createTlsContext());
      }
      broker.addConnector(connectorUri);
    }
    ManagementFactory.getPlatformMBeanServer()
        .registerMBean(new Connections(broker), new ObjectName("test:type=Connections"));
    broker.start();
    System.out.println("The broker has started");
    broker.waitUntilStopped();
  }

  private static void configureBroker(BrokerService broker, Properties settings) {
    // First, because getSystemUsage creates the message store according to "persistent".
    setProperties(broker, settings, "broker.");
    var queuePolicy = new PolicyEntry();
    queuePolicy.setQueue(">");
    var policies = new ArrayList<>(List.of(queuePolicy, createShippedTopicPolicy()));
    var plugins = new ArrayList<BrokerPlugin>();
    if (!settings.containsKey("shipped")) {
      broker.setSchedulerSupport(true);
      broker.getSystemUsage().setSendFailIfNoSpace(true);
      queuePolicy.setPrioritizedMessages(true);
      queuePolicy.setDeadLetterStrategy(createDeadLetterStrategy());
      queuePolicy.setExpireMessagesPeriod(1000);
      plugins.addAll(List.of(createAuthenticationPlugin(), createAuthorizationPlugin()));
    }
    if (settings.containsKey("preconfigured")) {
      CompanyConfiguration.apply(broker, queuePolicy, policies, plugins);
    }
    if (settings.containsKey("discardDeadLetters")) {
      queuePolicy.setDeadLetterStrategy(new DiscardingDeadLetterStrategy());
    }
    setProperties(queuePolicy, settings, "policy.");
    var policyMap = new PolicyMap();
    policyMap.setPolicyEntries(policies);
    broker.setDestinationPolicy(policyMap);
    broker.setPlugins(plugins.toArray(BrokerPlugin[]::new));
  }

  private static void setProperties(Object target, Properties settings, String prefix) {
    for (String key : settings.stringPropertyNames()) {
      if (key.startsWith(prefix)
          && !IntrospectionSupport.setProperty(target, key.substring(prefix.length()), settings.getProperty(key))) {
        throw new IllegalArgumentException("unknown setting in classic.properties: " + key);
      }
    }
  }

  private static PolicyEntry createShippedTopicPolicy() {
    var pendingLimit = new ConstantPendingMessageLimitStrategy();
    pendingLimit.setLimit(1000);
    var policy = new PolicyEntry();
    policy.setTopic(">");
    policy.setPendingMessageLimitStrategy(pendingLimit);
    return policy;
  }

  private static IndividualDeadLetterStrategy createDeadLetterStrategy() {
    var strategy = new IndividualDeadLetterStrategy();
    strategy.setQueuePrefix("");
    strategy.setQueueSuffix(".dlq");
    strategy.setProcessNonPersistent(true);
    strategy.setEnableAudit(false);
    return strategy;
  }

  private static BrokerPlugin createAuthenticationPlugin() {
    var plugin = new SimpleAuthenticationPlugin();
    plugin.setUserPasswords(
        Map.of("admin", "admin-password", "app", "app-password", "other", "other-password"));
    plugin.setUserGroups(Map.of("admin", Set.of(ADMINS), "app", Set.of(APPS), "other", Set.of(APPS)));
    return plugin;
  }

  private static BrokerPlugin createAuthorizationPlugin() {
    var queues = grantAccess(new AuthorizationEntry(), Set.of(ADMINS));
    queues.setQueue(">");
    var topics = grantAccess(new AuthorizationEntry(), ALL_GROUPS);
    topics.setTopic(">");
    var authorizationMap = new DefaultAuthorizationMap(List.of(queues, topics));
    authorizationMap.setTempDestinationAuthorizationEntry(
        grantAccess(new TempDestinationAuthorizationEntry(), ALL_GROUPS));
    return new AuthorizationPlugin(authorizationMap);
  }

  /** Lets all groups read and write, and only {@code adminGroups} create destinations. */
  private static <E extends AuthorizationEntry> E grantAccess(E entry, Set<Object> adminGroups) {
    entry.setReadACLs(ALL_GROUPS);
    entry.setWriteACLs(ALL_GROUPS);
    entry.setAdminACLs(adminGroups);
    return entry;
  }

  private static SSLContext createTlsContext() throws Exception {
    String pem = Files.readString(Path.of("tls.key")).replaceAll("-----[A-Z ]+-----", "");
    var key = new PKCS8EncodedKeySpec(Base64.getMimeDecoder().decode(pem));
    var store = KeyStore.getInstance("PKCS12");
    char[] password = "unused".toCharArray();
    store.load(null, password);
    store.setCertificateEntry("authority", readCertificate("ca.crt"));
    Certificate[] chain = {readCertificate("tls.crt")};
    store.setKeyEntry("broker", KeyFactory.getInstance("EC").generatePrivate(key), password, chain);
    var keyManagerFactory = KeyManagerFactory.getInstance("PKIX");
    keyManagerFactory.init(store, password);
    var trustManagerFactory = TrustManagerFactory.getInstance("PKIX");
    trustManagerFactory.init(store);
    var context = SSLContext.getInstance("TLS");
    context.init(keyManagerFactory.getKeyManagers(), trustManagerFactory.getTrustManagers(), null);
    return context;
  }

  private static Certificate readCertificate(String file) throws Exception {
    try (InputStream input = Files.newInputStream(Path.of(file))) {
      return CertificateFactory.getInstance("X.509").generateCertificate(input);
    }
  }
}
