import com.google.gson.JsonArray;
import com.google.gson.JsonElement;
import com.google.gson.JsonObject;
import jakarta.jms.ConnectionFactory;
import jakarta.jms.Destination;
import jakarta.jms.JMSException;
import jakarta.jms.Message;
import jakarta.jms.Session;
import jakarta.jms.TextMessage;
import jakarta.jms.Topic;
import java.util.ArrayList;
import java.util.List;
import java.util.Locale;
import java.util.concurrent.atomic.AtomicReference;
import org.springframework.jms.connection.SingleConnectionFactory;
import org.springframework.jms.core.JmsTemplate;
import org.springframework.jms.core.MessageCreator;
import org.springframework.jms.listener.DefaultMessageListenerContainer;
import org.springframework.jms.listener.SessionAwareMessageListener;

/** A typical Java service: Spring JMS on the broker's own client library, with default settings. */
final class SpringClient {
  private final SingleConnectionFactory connections;
  private final List<DefaultMessageListenerContainer> listeners = new ArrayList<>();
  private volatile Message lastReceived;

  SpringClient(JsonObject arguments) throws JMSException {
    String url = arguments.get("url").getAsString();
    String user = arguments.getAsJsonObject("login").get("username").getAsString();
    String password = arguments.getAsJsonObject("login").get("password").getAsString();
    ConnectionFactory factory =
        arguments.get("protocol").getAsString().equals("Core")
            ? new org.apache.activemq.artemis.jms.client.ActiveMQConnectionFactory(url, user, password)
            : new org.apache.activemq.ActiveMQConnectionFactory(user, password, url);
    connections = new SingleConnectionFactory(factory);
    connections.createConnection().start();
  }

  private JmsTemplate createTemplate(JsonObject arguments) {
    var template = new JmsTemplate(connections);
    if (arguments.has("waitMs")) {
      template.setReceiveTimeout(arguments.get("waitMs").getAsLong());
    }
    return template;
  }

  private Destination resolveDestination(JsonElement json) {
    return new JmsTemplate(connections).execute(session -> JmsJson.createDestination(session, json));
  }

  /** Stores the message in {@code created}, because its id is assigned only when it is sent. */
  private static MessageCreator createMessageCreator(JsonObject arguments, AtomicReference<Message> created) {
    return session -> {
      created.set(JmsJson.toMessage(session, arguments.getAsJsonObject("message")));
      return created.get();
    };
  }

  JsonElement send(JsonObject arguments) throws JMSException {
    var sent = new AtomicReference<Message>();
    createTemplate(arguments).send(resolveDestination(arguments.get("to")), createMessageCreator(arguments, sent));
    return JmsJson.toJsonString(sent.get().getJMSMessageID());
  }

  JsonElement receive(JsonObject arguments) throws JMSException {
    String selector = JmsJson.getOptionalString(arguments, "selector");
    lastReceived =
        createTemplate(arguments).receiveSelected(resolveDestination(arguments.get("from")), selector);
    return lastReceived == null ? null : JmsJson.fromMessage(lastReceived);
  }

  void reply(JsonObject arguments) throws JMSException {
    Message request = lastReceived;
    createTemplate(arguments).send(request.getJMSReplyTo(), session -> createReply(session, request, arguments));
  }

  /** Returns the request's message id and the reply that arrived on a temporary queue. */
  JsonElement sendRequest(JsonObject arguments) throws JMSException {
    var sent = new AtomicReference<Message>();
    Message reply =
        createTemplate(arguments)
            .sendAndReceive(resolveDestination(arguments.get("to")), createMessageCreator(arguments, sent));
    var exchange = new JsonArray();
    exchange.add(sent.get().getJMSMessageID());
    exchange.add(reply == null ? null : JmsJson.fromMessage(reply));
    return exchange;
  }

  /** Receives a message {@code count} times in a transaction that is rolled back, and returns the delivery times. */
  JsonElement rollBack(JsonObject arguments) throws JMSException {
    var deliveryTimes = new JsonArray();
    try (Session session = connections.createConnection().createSession(Session.SESSION_TRANSACTED);
        var consumer = session.createConsumer(JmsJson.createDestination(session, arguments.get("from")))) {
      while (deliveryTimes.size() < arguments.get("count").getAsInt()
          && consumer.receive(arguments.get("waitMs").getAsLong()) != null) {
        deliveryTimes.add(System.nanoTime() / 1_000_000);
        session.rollback();
      }
    }
    return deliveryTimes;
  }

  /** Leaves an inactive durable subscription, whose name is also its client id. */
  void subscribeDurably(JsonObject arguments) throws JMSException {
    String name = arguments.get("name").getAsString();
    try (var connection = connections.getTargetConnectionFactory().createConnection()) {
      connection.setClientID(name);
      Session session = connection.createSession(Session.AUTO_ACKNOWLEDGE);
      session.createDurableSubscriber((Topic) JmsJson.createDestination(session, arguments.get("from")), name);
    }
  }

  synchronized void startResponder(JsonObject arguments) {
    SessionAwareMessageListener<Message> responder =
        (request, session) -> {
          try (var producer = session.createProducer(request.getJMSReplyTo())) {
            producer.send(createReply(session, request, arguments));
          }
        };
    var listener = new DefaultMessageListenerContainer();
    listener.setConnectionFactory(connections);
    listener.setDestination(resolveDestination(arguments.get("from")));
    listener.setMessageListener(responder);
    listener.afterPropertiesSet();
    listener.start();
    listeners.add(listener);
  }

  private static Message createReply(Session session, Message request, JsonObject arguments) throws JMSException {
    Message reply = session.createTextMessage(((TextMessage) request).getText().toUpperCase(Locale.ROOT));
    boolean byMessageId = arguments.get("convention").getAsString().equals("MessageId");
    reply.setJMSCorrelationID(byMessageId ? request.getJMSMessageID() : request.getJMSCorrelationID());
    return reply;
  }

  synchronized void close() {
    listeners.forEach(DefaultMessageListenerContainer::shutdown);
    connections.destroy();
  }
}
