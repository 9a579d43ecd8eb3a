import com.google.gson.JsonElement;
import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.Executors;

/** Executes the fixtures' requests on JMS clients. Each request and response is one line of JSON. */
public final class JmsClients {
  private static final PrintStream RESPONSES = new PrintStream(System.out, true, StandardCharsets.UTF_8);
  private static final Map<String, SpringClient> CLIENTS = new ConcurrentHashMap<>();

  private JmsClients() {}

  public static void main(String[] arguments) throws IOException {
    var requests = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    try (var threads = Executors.newCachedThreadPool()) {
      for (String line; (line = requests.readLine()) != null; ) {
        JsonObject request = JsonParser.parseString(line).getAsJsonObject();
        threads.execute(() -> handleRequest(request));
      }
    }
  }

  private static void handleRequest(JsonObject request) {
    var response = new JsonObject();
    response.add("call", request.get("call"));
    try {
      response.add("result", invokeMethod(request));
    } catch (Exception error) {
      response.addProperty("error", error + " (cause: " + error.getCause() + ")");
    }
    RESPONSES.println(response);
  }

  private static JsonElement invokeMethod(JsonObject request) throws Exception {
    String name = request.get("client").getAsString();
    JsonObject arguments = request.getAsJsonObject("arguments");
    SpringClient client = CLIENTS.get(name);
    JsonElement result = null;
    switch (request.get("method").getAsString()) {
      case "connect" -> CLIENTS.put(name, new SpringClient(arguments));
      case "send" -> result = client.send(arguments);
      case "receive" -> result = client.receive(arguments);
      case "reply" -> client.reply(arguments);
      case "request" -> result = client.sendRequest(arguments);
      case "rollBack" -> result = client.rollBack(arguments);
      case "subscribe" -> client.subscribeDurably(arguments);
      case "serve" -> client.startResponder(arguments);
      case "close" -> CLIENTS.remove(name).close();
      default -> throw new IllegalArgumentException("no such method in " + request);
    }
    return result;
  }
}
