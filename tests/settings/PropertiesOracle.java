import java.io.*;
import java.nio.charset.StandardCharsets;
import java.util.*;

/** Reads one file a line, in Base64, and prints what java.util.Properties finds in it, as hexadecimal UTF-16. */
public class PropertiesOracle {
    public static void main(String[] arguments) throws IOException {
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.US_ASCII));
        for (String line; (line = input.readLine()) != null; ) {
            Properties properties = new Properties();
            try {
                properties.load(new ByteArrayInputStream(Base64.getDecoder().decode(line)));
            } catch (IllegalArgumentException malformedEscape) {
                System.out.println("malformed");
                continue;
            }
            StringJoiner pairs = new StringJoiner(" ");
            properties.forEach((key, value) -> pairs.add(hex(key) + "=" + hex(value)));
            System.out.println(pairs);
        }
    }

    private static String hex(Object text) {
        StringBuilder digits = new StringBuilder();
        text.toString().chars().forEach(unit -> digits.append(String.format("%04x", unit)));
        return digits.toString();
    }
}
