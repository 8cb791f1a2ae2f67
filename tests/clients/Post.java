import java.io.ByteArrayInputStream;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpRequest.BodyPublishers;
import java.net.http.HttpResponse.BodyHandlers;
import java.util.List;

/** Posts standard input to a URL in four ways, with the default client, which offers h2c. */
class Post {
    public static void main(String[] arguments) throws Exception {
        byte[] body = System.in.readAllBytes();
        var client = HttpClient.newHttpClient();
        var sized = BodyPublishers.ofByteArray(body);
        var chunked = BodyPublishers.ofInputStream(() -> new ByteArrayInputStream(body));
        for (var publisher : List.of(sized, chunked)) {
            for (boolean asksFirst : List.of(false, true)) {
                var request = HttpRequest.newBuilder(URI.create(arguments[0]))
                    .expectContinue(asksFirst).POST(publisher).build();
                var reply = client.send(request, BodyHandlers.ofString());
                System.out.println(reply.statusCode() + " " + reply.body());
            }
        }
    }
}
