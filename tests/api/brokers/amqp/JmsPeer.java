import jakarta.jms.*;
import java.util.Arrays;
import java.util.Objects;
import org.apache.activemq.artemis.jms.client.ActiveMQConnectionFactory;

/**
 * Sends a text, a bytes and a map message, and checks the answers that come to their reply addresses.
 * Arguments: the URL, the user, the queue, and the expiry that the answers have.
 */
public class JmsPeer {
    static final long HOUR = 3_600_000;

    public static void main(String[] arguments) throws Exception {
        try (var factory = new ActiveMQConnectionFactory(arguments[0]);
                var connection = factory.createConnection(arguments[1], System.getenv("PASSWORD"))) {
            connection.start();
            Session session = connection.createSession();
            Queue queue = session.createQueue(arguments[2]);
            BytesMessage bytes = session.createBytesMessage();
            bytes.writeBytes(new byte[] {0, -1, 10});
            MapMessage map = session.createMapMessage();
            map.setString("item", "tea");
            map.setInt("count", 3);
            map.setDouble("price", 2.5);
            map.setBoolean("paid", true);

            var text = (TextMessage) ask(session, queue, session.createTextMessage("gr\u00fcn"),
                    session.createQueue(arguments[2] + ".answers"), arguments);
            expect("bl\u00e5", text.getText());
            var binary = ask(session, queue, bytes, session.createTopic(arguments[2] + ".news"), arguments);
            expect("[1, -2]", Arrays.toString(((BytesMessage) binary).getBody(byte[].class)));
            var entries = (MapMessage) ask(session, queue, map, session.createTemporaryQueue(), arguments);
            expect("ok", entries.getObject("state"));
            expect(7, entries.getObject("count"));
            expect(1L << 40, entries.getObject("total"));
            expect(0.5, entries.getObject("share"));
        }
    }

    static Message ask(Session session, Queue queue, Message request, Destination replyTo, String[] arguments)
            throws JMSException {
        Object[] values = {"\u4e16\u754c", true, (byte) -1, (short) -2, -3, -4L, 0.5f, 0.25};
        for (Object value : values) {
            request.setObjectProperty("a" + value.getClass().getSimpleName(), value);
        }
        request.setJMSCorrelationID("order 7");
        request.setJMSType("created");
        request.setJMSReplyTo(replyTo);
        MessageConsumer answers = session.createConsumer(replyTo, "JMSType = 'answer' AND anInt = 1");
        session.createProducer(queue).send(request, DeliveryMode.PERSISTENT, 7, HOUR);

        Message answer = Objects.requireNonNull(answers.receive(60_000), "no answer came");
        for (Object value : values) {
            expect(value, answer.getObjectProperty("a" + value.getClass().getSimpleName()));
        }
        expect(request.getJMSMessageID(), answer.getJMSCorrelationID());
        expect(request.getJMSExpiration(), answer.getLongProperty("expiry"));
        expect(Long.parseLong(arguments[3]), answer.getJMSExpiration());
        expect(2, answer.getJMSPriority());
        expect(DeliveryMode.PERSISTENT, answer.getJMSDeliveryMode());
        expect("later", ((Topic) answer.getJMSReplyTo()).getTopicName());
        return answer;
    }

    static void expect(Object expected, Object found) {
        if (!expected.equals(found)) {
            throw new AssertionError("expected " + expected + " but found " + found);
        }
    }
}
