import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.admin.*;

/** Lets a user log in with SCRAM too. Arguments: the server, the user and the password. */
public class EnableScram {
    public static void main(String[] arguments) throws Exception {
        String user = arguments[1], password = arguments[2];
        Map<String, Object> settings = Map.of(
            "bootstrap.servers", arguments[0],
            "security.protocol", "SASL_PLAINTEXT",
            "sasl.mechanism", "PLAIN",
            "sasl.jaas.config", "org.apache.kafka.common.security.plain.PlainLoginModule required"
                + " username=\"" + user + "\" password=\"" + password + "\";");
        try (Admin admin = Admin.create(settings)) {
            for (var mechanism : List.of(ScramMechanism.SCRAM_SHA_256, ScramMechanism.SCRAM_SHA_512)) {
                var credential = new ScramCredentialInfo(mechanism, 4096);
                admin.alterUserScramCredentials(List.of(new UserScramCredentialUpsertion(user, credential, password)))
                    .all().get();
            }
        }
    }
}
