import java.nio.file.Path;
import org.apache.activemq.artemis.core.server.embedded.EmbeddedActiveMQ;
import org.apache.activemq.artemis.spi.core.security.ActiveMQJAASSecurityManager;

/** Runs Artemis from the files that the test fixture wrote to the working directory. */
public final class ArtemisBroker {
  private ArtemisBroker() {}

  public static void main(String[] arguments) throws Exception {
    var broker = new EmbeddedActiveMQ();
    broker.setConfigResourcePath(Path.of("data/etc/broker.xml").toUri().toString());
    broker.setPropertiesResourcePath(Path.of("broker.properties").toAbsolutePath().toString());
    broker.setSecurityManager(new ActiveMQJAASSecurityManager("activemq"));
    broker.start();
    Runtime.getRuntime().addShutdownHook(new Thread(() -> stop(broker)));
    System.out.println("The broker has started");
    Thread.currentThread().join();
  }

  private static void stop(EmbeddedActiveMQ broker) {
    try {
      broker.stop();
    } catch (Exception error) {
      throw new IllegalStateException(error);
    }
  }
}
