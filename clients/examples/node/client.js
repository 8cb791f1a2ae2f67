// Pipit over gRPC, from Node. Run it from the repository's root, beside `pipit serve`:
//   npm ci --prefix clients/examples/node
//   node clients/examples/node/client.js [HOST:PORT]

import { readFile } from "node:fs/promises";
import { promisify } from "node:util";

import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

// Seeds have 63 bits, which a JavaScript number cannot hold, so they are read as strings.
const definition = await protoLoader.load("proto/pipit_proto/v1/inference.proto", {
  longs: String,
  defaults: true,
});
const { Inference } = grpc.loadPackageDefinition(definition).pipit.v1;
const client = new Inference(process.argv[2] ?? "127.0.0.1:50051", grpc.credentials.createInsecure());

const metadata = new grpc.Metadata();
const key = process.env.PIPIT_API_KEY?.split(",")[0];
if (key) metadata.set("authorization", `Bearer ${key}`);
const call = (method, request) => promisify(client[method]).call(client, request, metadata);

const request = { prompt: "Hello, my name is", maxTokens: 8, temperature: 0 };
for await (const delta of client.generateStream(request, metadata)) process.stdout.write(delta.text);
console.log();

const { tokens } = await call("tokenize", { prompt: "Hello world" });
console.log(JSON.stringify(tokens));

const { results } = await call("classify", { images: [await readFile("docs/samples/cat.jpg")] });
console.log(`${results[0].label}: ${results[0].score.toFixed(2)}`);

client.close();
