/** Inspects and closes AMQP connections. Classic's own MBeans do not count sessions. */
public interface ConnectionsMBean {
  /** Returns the id, user and container id of each connection. */
  String[][] listConnections();

  /** Returns the number of sessions on the connection {@code id}. */
  int countSessions(String id);

  /** Closes the connection {@code id}. */
  void closeConnection(String id) throws Exception;
}
