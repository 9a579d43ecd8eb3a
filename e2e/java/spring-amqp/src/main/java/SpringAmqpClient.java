import java.util.Date;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import org.springframework.amqp.core.Message;
import org.springframework.amqp.core.MessageProperties;
import org.springframework.amqp.rabbit.connection.CachingConnectionFactory;
import org.springframework.amqp.rabbit.core.RabbitTemplate;
import org.springframework.amqp.support.converter.JacksonJsonMessageConverter;
import org.springframework.amqp.support.postprocessor.DelegatingDecompressingPostProcessor;
import org.springframework.amqp.support.postprocessor.GZipPostProcessor;
import tools.jackson.databind.json.JsonMapper;

/**
 * Exchanges compressed JSON over AMQP 0-9-1 with a RabbitTemplate, and prints what it received as JSON.
 *
 * <p>It publishes a parcel to an exchange, receives one from a queue, and then sends a request with direct reply-to.
 * The arguments are the port, the user name, the password, the exchange, that queue and the request queue.
 */
public final class SpringAmqpClient {
  public record Parcel(String id) {}

  private static final long TIMEOUT_MILLIS = 60_000;

  private SpringAmqpClient() {}

  public static void main(String[] arguments) {
    var connections = new CachingConnectionFactory("127.0.0.1", Integer.parseInt(arguments[0]));
    connections.setUsername(arguments[1]);
    connections.setPassword(arguments[2]);
    var template = new RabbitTemplate(connections);
    template.setMessageConverter(new JacksonJsonMessageConverter("*"));
    template.setBeforePublishPostProcessors(new GZipPostProcessor());
    template.setAfterReceivePostProcessors(new DelegatingDecompressingPostProcessor());
    template.setReplyTimeout(TIMEOUT_MILLIS);
    // Before RabbitMQ 4.2, an AMQP 1.0 client cannot reply to a direct reply-to address.
    template.setUseTemporaryReplyQueues("4.1".equals(System.getenv("QUEUESIDE_RABBITMQ_VERSION")));
    try {
      template.convertAndSend(arguments[3], "parcel.sent", new Parcel("p-1"), message -> {
        setProperties(message.getMessageProperties(), arguments[1]);
        return message;
      });
      Message received = Objects.requireNonNull(template.receive(arguments[4], TIMEOUT_MILLIS), "no message");
      Object reply = template.convertSendAndReceive("", arguments[5], new Parcel("request"));
      MessageProperties properties = received.getMessageProperties();
      var report = Map.of(
          "parcelId", ((Parcel) template.getMessageConverter().fromMessage(received)).id(),
          "type", properties.getType(),
          "appId", properties.getAppId(),
          "headers", properties.getHeaders(),
          "reply", Objects.requireNonNull(reply, "no reply"));
      System.out.println(JsonMapper.shared().writeValueAsString(report));
    } finally {
      template.destroy();
      connections.destroy();
    }
  }

  private static void setProperties(MessageProperties properties, String username) {
    properties.setType("ParcelSent");
    properties.setAppId("depot");
    properties.setUserId(username);
    properties.setTimestamp(new Date(1_700_000_000_000L));
    properties.setHeader("x-tenant", "acme");
    properties.setHeader("x-tags", List.of("fragile", "heavy"));
  }
}
