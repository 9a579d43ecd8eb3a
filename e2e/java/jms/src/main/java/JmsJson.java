import com.google.gson.Gson;
import com.google.gson.JsonArray;
import com.google.gson.JsonElement;
import com.google.gson.JsonObject;
import jakarta.jms.BytesMessage;
import jakarta.jms.Destination;
import jakarta.jms.JMSException;
import jakarta.jms.MapMessage;
import jakarta.jms.Message;
import jakarta.jms.MessageEOFException;
import jakarta.jms.ObjectMessage;
import jakarta.jms.Queue;
import jakarta.jms.Session;
import jakarta.jms.StreamMessage;
import jakarta.jms.TextMessage;
import jakarta.jms.Topic;
import java.util.Base64;
import java.util.Enumeration;

/** Converts between JMS messages and the JSON format of the Rust fixture {@code JmsMessage}. */
final class JmsJson {
  private static final Gson GSON = new Gson();

  private JmsJson() {}

  static JsonElement toJsonString(String text) {
    return GSON.toJsonTree(text);
  }

  static String getOptionalString(JsonObject json, String field) {
    return json.has(field) && !json.get(field).isJsonNull() ? json.get(field).getAsString() : null;
  }

  private static JsonObject createTaggedValue(String type, Object value) {
    var json = new JsonObject();
    json.addProperty("type", type);
    if (value != null) {
      json.add("value", GSON.toJsonTree(value));
    }
    return json;
  }

  private static String getType(JsonElement json) {
    return json.getAsJsonObject().get("type").getAsString();
  }

  private static JsonElement getValue(JsonElement json) {
    return json.getAsJsonObject().get("value");
  }

  static Destination createDestination(Session session, JsonElement json) throws JMSException {
    String name = getValue(json).getAsString();
    return getType(json).equals("topic") ? session.createTopic(name) : session.createQueue(name);
  }

  private static Object toValue(JsonElement json) {
    JsonElement value = getValue(json);
    return switch (getType(json)) {
      case "null" -> null;
      case "bool" -> value.getAsBoolean();
      case "byte" -> value.getAsByte();
      case "short" -> value.getAsShort();
      case "int" -> value.getAsInt();
      case "long" -> value.getAsLong();
      case "float" -> value.getAsFloat();
      case "double" -> value.getAsDouble();
      case "char" -> value.getAsString().charAt(0);
      case "string" -> value.getAsString();
      case "binary" -> Base64.getDecoder().decode(value.getAsString());
      default -> throw new IllegalArgumentException("JMS has no type for " + json);
    };
  }

  private static JsonObject fromValue(Object value) {
    return switch (value) {
      case null -> createTaggedValue("null", null);
      case Boolean typed -> createTaggedValue("bool", typed);
      case Byte typed -> createTaggedValue("byte", typed);
      case Short typed -> createTaggedValue("short", typed);
      case Integer typed -> createTaggedValue("int", typed);
      case Long typed -> createTaggedValue("long", typed);
      case Float typed -> createTaggedValue("float", typed);
      case Double typed -> createTaggedValue("double", typed);
      case Character typed -> createTaggedValue("char", typed);
      case String typed -> createTaggedValue("string", typed);
      case byte[] typed -> createTaggedValue("binary", Base64.getEncoder().encodeToString(typed));
      default -> createTaggedValue("other", value.toString());
    };
  }

  static Message toMessage(Session session, JsonObject json) throws JMSException {
    Message message = createMessageWithBody(session, json.get("body"));
    message.setJMSCorrelationID(getOptionalString(json, "correlation_id"));
    message.setJMSType(getOptionalString(json, "jms_type"));
    if (!json.get("reply_to").isJsonNull()) {
      message.setJMSReplyTo(createDestination(session, json.get("reply_to")));
    }
    for (var property : json.getAsJsonObject("properties").entrySet()) {
      message.setObjectProperty(property.getKey(), toValue(property.getValue()));
    }
    return message;
  }

  private static Message createMessageWithBody(Session session, JsonElement body) throws JMSException {
    return switch (getType(body)) {
      case "text" -> session.createTextMessage(getValue(body).getAsString());
      case "object" -> session.createObjectMessage(getValue(body).getAsString());
      case "bytes" -> {
        BytesMessage message = session.createBytesMessage();
        message.writeBytes(Base64.getDecoder().decode(getValue(body).getAsString()));
        yield message;
      }
      case "map" -> {
        MapMessage message = session.createMapMessage();
        for (var entry : getValue(body).getAsJsonObject().entrySet()) {
          message.setObject(entry.getKey(), toValue(entry.getValue()));
        }
        yield message;
      }
      case "stream" -> {
        StreamMessage message = session.createStreamMessage();
        for (JsonElement item : getValue(body).getAsJsonArray()) {
          message.writeObject(toValue(item));
        }
        yield message;
      }
      default -> session.createMessage();
    };
  }

  static JsonObject fromMessage(Message message) throws JMSException {
    var json = new JsonObject();
    json.add("body", encodeBody(message));
    json.addProperty("id", message.getJMSMessageID());
    json.addProperty("correlation_id", message.getJMSCorrelationID());
    json.addProperty("jms_type", message.getJMSType());
    json.addProperty("priority", message.getJMSPriority());
    json.addProperty("expires_at", message.getJMSExpiration());
    json.addProperty("persistent", message.getJMSDeliveryMode() == jakarta.jms.DeliveryMode.PERSISTENT);
    if (message.getJMSReplyTo() instanceof Queue queue) {
      json.add("reply_to", createTaggedValue("queue", queue.getQueueName()));
    } else if (message.getJMSReplyTo() instanceof Topic topic) {
      json.add("reply_to", createTaggedValue("topic", topic.getTopicName()));
    }
    var properties = new JsonObject();
    for (Enumeration<?> names = message.getPropertyNames(); names.hasMoreElements(); ) {
      String name = (String) names.nextElement();
      properties.add(name, fromValue(message.getObjectProperty(name)));
    }
    json.add("properties", properties);
    return json;
  }

  private static JsonObject encodeBody(Message message) throws JMSException {
    return switch (message) {
      case TextMessage text -> createTaggedValue("text", text.getText());
      case ObjectMessage object -> createTaggedValue("object", String.valueOf(object.getObject()));
      case BytesMessage bytes -> {
        byte[] content = new byte[(int) bytes.getBodyLength()];
        bytes.readBytes(content);
        yield createTaggedValue("bytes", Base64.getEncoder().encodeToString(content));
      }
      case MapMessage map -> {
        var entries = new JsonObject();
        for (Enumeration<?> names = map.getMapNames(); names.hasMoreElements(); ) {
          String name = (String) names.nextElement();
          entries.add(name, fromValue(map.getObject(name)));
        }
        yield createTaggedValue("map", entries);
      }
      case StreamMessage stream -> createTaggedValue("stream", readStreamItems(stream));
      default -> createTaggedValue("none", null);
    };
  }

  private static JsonArray readStreamItems(StreamMessage stream) throws JMSException {
    var items = new JsonArray();
    try {
      while (true) {
        items.add(fromValue(stream.readObject()));
      }
    } catch (MessageEOFException end) {
      return items;
    }
  }
}
