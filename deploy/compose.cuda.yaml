# docker compose --file deploy/compose.yaml --file deploy/compose.cuda.yaml up --build
services:
  pipit:
    build:
      target: cuda
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
