import java.util.List;
import java.util.Map;
import org.apache.activemq.broker.BrokerService;
import org.apache.activemq.broker.TransportConnectionState;
import org.apache.activemq.broker.region.RegionBroker;
import org.apache.activemq.command.ConnectionId;
import org.apache.activemq.state.ConnectionState;

/** Implements {@link ConnectionsMBean} from the broker's connection state. */
public final class Connections implements ConnectionsMBean {
  private final BrokerService broker;

  Connections(BrokerService broker) {
    this.broker = broker;
  }

  private Map<ConnectionId, ConnectionState> getConnectionStates() {
    return ((RegionBroker) broker.getRegionBroker()).getConnectionStates();
  }

  @Override
  public String[][] listConnections() {
    List<ConnectionState> states;
    synchronized (getConnectionStates()) {
      states = List.copyOf(getConnectionStates().values());
    }
    return states.stream()
        .filter(state -> state instanceof TransportConnectionState transportState && isAmqp(transportState))
        .map(ConnectionState::getInfo)
        .map(info -> new String[] {info.getConnectionId().getValue(), info.getUserName(), info.getClientId()})
        .toArray(String[][]::new);
  }

  private static boolean isAmqp(TransportConnectionState state) {
    return state.getConnection().getConnector().toString().startsWith("amqp");
  }

  @Override
  public int countSessions(String id) {
    ConnectionState state = getConnectionStates().get(new ConnectionId(id));
    // Every connection has an internal session with the id -1.
    return state == null ? 0 : (int) state.getSessionIds().stream().filter(session -> session.getValue() >= 0).count();
  }

  @Override
  public void closeConnection(String id) throws Exception {
    if (getConnectionStates().get(new ConnectionId(id)) instanceof TransportConnectionState state) {
      state.getConnection().stop();
    }
  }
}
