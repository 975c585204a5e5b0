import java.nio.file.Path;
import org.apache.activemq.artemis.core.config.impl.SecurityConfiguration;
import org.apache.activemq.artemis.core.server.ActiveMQServer;
import org.apache.activemq.artemis.core.server.embedded.EmbeddedActiveMQ;
import org.apache.activemq.artemis.spi.core.security.ActiveMQJAASSecurityManager;
import org.apache.activemq.artemis.spi.core.security.jaas.InVMLoginModule;

/** Runs the broker.xml of the working directory, with one user. */
public class Launcher {
    public static void main(String[] arguments) throws Exception {
        String user = System.getenv("BROKER_USER");
        var users = new SecurityConfiguration();
        users.addUser(user, System.getenv("BROKER_PASSWORD"));
        users.addRole(user, "amq");

        var broker = new EmbeddedActiveMQ();
        broker.setConfigResourcePath(Path.of("broker.xml").toUri().toString());
        broker.setSecurityManager(new ActiveMQJAASSecurityManager(InVMLoginModule.class.getName(), users));
        broker.start();

        // Artemis only logs a port that it cannot bind, or a journal that it cannot read.
        ActiveMQServer server = broker.getActiveMQServer();
        boolean serving = server.isActive()
                && server.getConfiguration().getAcceptorConfigurations().stream()
                        .map(acceptor -> server.getRemotingService().getAcceptor(acceptor.getName()))
                        .allMatch(acceptor -> acceptor != null && acceptor.isStarted());
        if (!serving) {
            System.exit(1);
        }
        Runtime.getRuntime().addShutdownHook(new Thread(() -> {
            try {
                broker.stop();
            } catch (Exception error) {
                error.printStackTrace();
            }
        }));
        System.out.println("Artemis is serving");
        Thread.currentThread().join();
    }
}
