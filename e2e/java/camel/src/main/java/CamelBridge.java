import org.apache.activemq.artemis.jms.client.ActiveMQConnectionFactory;
import org.apache.camel.CamelContext;
import org.apache.camel.ExchangePattern;
import org.apache.camel.builder.RouteBuilder;
import org.apache.camel.component.jms.JmsComponent;
import org.apache.camel.component.netty.http.NettyHttpComponent;
import org.apache.camel.impl.DefaultCamelContext;
import org.apache.camel.model.RouteDefinition;
import org.messaginghub.pooled.jms.JmsPoolConnectionFactory;

/** An HTTP-to-JMS bridge for Artemis, built with Camel, that the benchmark compares with the sidecar. */
public final class CamelBridge extends RouteBuilder {
    private final String port;
    private final String queue;
    private final String replyQueue;

    private CamelBridge(String port, String queue, String replyQueue) {
        this.port = port;
        this.queue = "jms:queue:" + queue;
        this.replyQueue = replyQueue;
    }

    /** Takes the HTTP port, the broker's URL, user and password, the queue, a reply queue and the number of callers. */
    public static void main(String[] arguments) throws Exception {
        int callers = Integer.parseInt(arguments[6]);
        JmsPoolConnectionFactory pool = new JmsPoolConnectionFactory();
        pool.setConnectionFactory(new ActiveMQConnectionFactory(arguments[1], arguments[2], arguments[3]));
        // A persistent send blocks its session and its thread, so each caller needs one of both.
        pool.setMaxSessionsPerConnection(callers + 16);
        // Caches a producer for each destination, which avoids an address lookup on the broker for each message.
        pool.setExplicitProducerCacheSize(4);
        pool.setUseAnonymousProducers(false);

        CamelContext camel = new DefaultCamelContext();
        camel.setStreamCaching(false);
        camel.addComponent("jms", JmsComponent.jmsComponentAutoAcknowledge(pool));
        camel.getComponent("netty-http", NettyHttpComponent.class).setMaximumPoolSize(callers);
        camel.addRoutes(new CamelBridge(arguments[0], arguments[4], arguments[5]));
        camel.start();
        Thread.currentThread().join();
    }

    @Override
    public void configure() {
        createPostRoute("/send").to(ExchangePattern.InOnly, queue).setBody(constant(""));
        createPostRoute("/request-temporary").to(ExchangePattern.InOut, queue).removeHeaders("*");
        createPostRoute("/request-exclusive")
                .to(ExchangePattern.InOut, queue + "?replyToType=Exclusive&replyTo=" + replyQueue)
                .removeHeaders("*");
        createPostRoute("/ready").setBody(constant(""));
    }

    private RouteDefinition createPostRoute(String path) {
        return from("netty-http:http://127.0.0.1:" + port + path + "?chunkedMaxContentLength=16777216&backlog=1024")
                .convertBodyTo(byte[].class)
                .removeHeaders("*");
    }
}
